//! Virtio over PCI (virtio 1.2, section 4.1), with split queues and no legacy interface.

use std::mem::{self, offset_of};
use std::ops::Range;

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Device;
use crate::devices::bus::Bus;
use crate::devices::pci::{Function, Identity};
use crate::devices::{read_bytes, write_bytes};

const VENDOR_ID: u16 = 0x1AF4;
/// The device's own ID is added to this.
const FIRST_DEVICE_ID: u16 = 0x1040;
const CLASS_OTHER_STORAGE: u16 = 0x0180;

const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC;
/// Room for the pages of the largest request.
const QUEUE_SIZE: u16 = 512;
const NO_VECTOR: u16 = 0xFFFF;
const ISR_QUEUE: u8 = 1 << 0;

/// Where each structure lies in the BAR.
const COMMON: Range<usize> = 0..size_of::<Common>();
const NOTIFY: Range<usize> = 0x100..0x102;
const ISR: Range<usize> = 0x200..0x201;
const DEVICE: usize = 0x300;

/// `virtio_pci_common_cfg`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Common {
    device_feature_select: u32,
    device_feature: u32,
    driver_feature_select: u32,
    driver_feature: u32,
    config_msix_vector: u16,
    num_queues: u16,
    device_status: u8,
    config_generation: u8,
    queue_select: u16,
    queue_size: u16,
    queue_msix_vector: u16,
    queue_enable: u16,
    queue_notify_off: u16,
    queue_desc: u64,
    queue_driver: u64,
    queue_device: u64,
}

/// Each `virtio_pci_cap`, from its type onwards.
fn capabilities(config_size: usize) -> impl Iterator<Item = Vec<u8>> {
    // With a multiplier of zero, all queues are announced at one address.
    let multiplier = &[0; 4][..];
    let device = DEVICE..DEVICE + config_size;
    let structures = [(COMMON, &[][..]), (NOTIFY, multiplier), (ISR, &[]), (device, &[])];
    (1..).zip(structures).map(|(kind, (range, more))| {
        let place = [range.start as u32, range.len() as u32];
        let bar_id_and_padding = [0; 4];
        [&[kind][..], &bar_id_and_padding, place.as_bytes(), more].concat()
    })
}

/// What a reset clears.
struct State {
    device_features: u64,
    device_feature_select: u32,
    driver_feature_select: u32,
    driver_features: [u32; 2],
    status: u8,
    queue_select: u16,
    queues: Vec<Queue>,
    isr: u8,
}

impl State {
    fn new(device_features: u64, queues: usize) -> Self {
        let queue = |_| Queue::new(QUEUE_SIZE).expect("the size is a power of two");
        Self {
            device_features,
            device_feature_select: 0,
            driver_feature_select: 0,
            driver_features: [0; _],
            status: 0,
            queue_select: 0,
            queues: (0..queues).map(queue).collect(),
            isr: 0,
        }
    }

    fn common(&self) -> Common {
        let queue = self.queues.get(usize::from(self.queue_select));
        let word = |words: &[u32], select| words.get(select as usize).copied().unwrap_or(0);
        let offered = [self.device_features as u32, (self.device_features >> 32) as u32];
        Common {
            device_feature_select: self.device_feature_select,
            device_feature: word(&offered, self.device_feature_select),
            driver_feature_select: self.driver_feature_select,
            driver_feature: word(&self.driver_features, self.driver_feature_select),
            config_msix_vector: NO_VECTOR,
            num_queues: self.queues.len() as u16,
            device_status: self.status,
            queue_select: self.queue_select,
            queue_size: queue.map_or(0, Queue::size),
            queue_msix_vector: NO_VECTOR,
            queue_enable: queue.is_some_and(Queue::ready).into(),
            queue_desc: queue.map_or(0, Queue::desc_table),
            queue_driver: queue.map_or(0, Queue::avail_ring),
            queue_device: queue.map_or(0, Queue::used_ring),
            ..Common::default()
        }
    }

    fn write_common(&mut self, offset: usize, size: u8, value: u64) {
        let mut new = self.common();
        write_bytes(new.as_mut_bytes(), offset, size, value);
        if offset == offset_of!(Common, device_status) && new.device_status == 0 {
            *self = Self::new(self.device_features, self.queues.len());
            return;
        }
        // These go to what was selected before this write, which is what `new` shows.
        if let Some(word) = self.driver_features.get_mut(self.driver_feature_select as usize) {
            *word = new.driver_feature;
        }
        if let Some(queue) = self.queues.get_mut(usize::from(self.queue_select)) {
            let (low, high) = (|it: u64| Some(it as u32), |it: u64| Some((it >> 32) as u32));
            queue.set_size(new.queue_size);
            queue.set_ready(new.queue_enable != 0);
            queue.set_desc_table_address(low(new.queue_desc), high(new.queue_desc));
            queue.set_avail_ring_address(low(new.queue_driver), high(new.queue_driver));
            queue.set_used_ring_address(low(new.queue_device), high(new.queue_device));
        }
        self.device_feature_select = new.device_feature_select;
        self.driver_feature_select = new.driver_feature_select;
        self.status = new.device_status;
        self.queue_select = new.queue_select;
    }
}

/// A device as a PCI function.
pub struct Virtio<D> {
    state: State,
    device: D,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl<D: Device> Virtio<D> {
    pub fn new(device: D) -> Self {
        let state = State::new(FEATURES | device.features(), D::QUEUES);
        Self { state, device, request: Vec::new(), reply: Vec::new() }
    }

    /// `None` if the queue or one of its buffers is not sound.
    fn serve(&mut self, now: u64, index: usize, bus: &Bus) -> Option<()> {
        let memory = &*bus.memory;
        let queue = self.state.queues.get_mut(index).filter(|queue| queue.is_valid(memory))?;
        // Replies can land on the ring itself, and so add requests for ever.
        for _ in 0..queue.size() {
            let Some(chain) = queue.pop_descriptor_chain(memory) else { break };
            let head = chain.head_index();
            let (outputs, inputs): (Vec<_>, Vec<_>) = chain.partition(Descriptor::is_write_only);
            gather(&inputs, D::MAX_REQUEST, &mut self.request, bus)?;
            let room = outputs.iter().map(|buffer| buffer.len() as usize).sum();
            self.device.answer(now, &self.request, room, &mut self.reply)?;
            let written = scatter(&self.reply, &outputs, bus)?;
            queue.add_used(memory, head, written as u32).ok()?;
            self.state.isr |= ISR_QUEUE;
        }
        Some(())
    }
}

impl<D: Device> Function for Virtio<D> {
    fn identity(&self) -> Identity {
        let device = FIRST_DEVICE_ID + D::ID as u16;
        Identity { vendor: VENDOR_ID, device, class: CLASS_OTHER_STORAGE }
    }

    fn capabilities(&self) -> Vec<Vec<u8>> {
        capabilities(self.device.config().len()).collect()
    }

    fn interrupts(&self) -> bool {
        self.state.isr != 0
    }

    fn read(&mut self, offset: usize, size: u8) -> u64 {
        if COMMON.contains(&offset) {
            read_bytes(self.state.common().as_bytes(), offset, size)
        } else if ISR.contains(&offset) {
            mem::take(&mut self.state.isr).into()
        } else if offset >= DEVICE {
            read_bytes(self.device.config(), offset - DEVICE, size)
        } else {
            0
        }
    }

    fn write(&mut self, now: u64, offset: usize, size: u8, value: u64, bus: &Bus) {
        let (ok, broken) = (VIRTIO_CONFIG_S_DRIVER_OK as u8, VIRTIO_CONFIG_S_NEEDS_RESET as u8);
        if COMMON.contains(&offset) {
            self.state.write_common(offset, size, value);
        } else if offset == NOTIFY.start
            && self.state.status & (ok | broken) == ok
            && self.serve(now, value as usize, bus).is_none()
        {
            self.state.status |= broken;
        }
    }
}

fn gather(buffers: &[Descriptor], limit: usize, request: &mut Vec<u8>, bus: &Bus) -> Option<()> {
    request.clear();
    for buffer in buffers {
        let start = request.len();
        let end = Some(start + buffer.len() as usize).filter(|&end| end <= limit)?;
        request.resize(end, 0);
        bus.memory.read_slice(&mut request[start..], buffer.addr()).ok()?;
    }
    Some(())
}

/// Gives how much of the reply the buffers had room for.
fn scatter(reply: &[u8], buffers: &[Descriptor], bus: &Bus) -> Option<usize> {
    let mut rest = reply;
    for buffer in buffers {
        let part = rest.split_off(..rest.len().min(buffer.len() as usize))?;
        if !part.is_empty() {
            bus.memory.write_slice(part, buffer.addr()).ok()?;
        }
    }
    Some(reply.len() - rest.len())
}
