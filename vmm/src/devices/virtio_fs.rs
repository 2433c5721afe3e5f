//! A virtio 1.2 file system device on the PCI transport.
//!
//! Requests are answered within the write that announces them, so they take no guest time and
//! repeat exactly. There is one request queue, and no DAX window.

use std::mem::{self, offset_of};
use std::ops::Range;

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bus::Bus;
use super::{read_bytes, write_bytes};
use crate::fuse;

pub const PCI_IDS: [u16; 2] = [0x1AF4, 0x1040 + VIRTIO_ID_FS as u16];

const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC;
/// The high-priority queue and one for requests.
const QUEUES: usize = 2;
/// Room for the pages of the largest request.
const QUEUE_SIZE: u16 = 512;
const NO_VECTOR: u16 = 0xFFFF;
const ISR_QUEUE: u8 = 1 << 0;

/// Where each structure lies in the BAR.
const COMMON: Range<usize> = 0..size_of::<Common>();
const NOTIFY: Range<usize> = 0x100..0x102;
const ISR: Range<usize> = 0x200..0x201;
const DEVICE: Range<usize> = 0x300..0x300 + size_of::<DeviceConfig>();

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

/// `virtio_fs_config`.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct DeviceConfig {
    tag: [u8; 36],
    num_request_queues: u32,
}

/// Each `virtio_pci_cap`, from its type onwards.
pub fn capabilities() -> impl Iterator<Item = Vec<u8>> {
    // With a multiplier of zero, all queues are announced at one address.
    let multiplier = &[0; 4][..];
    let structures = [(COMMON, &[][..]), (NOTIFY, multiplier), (ISR, &[]), (DEVICE, &[])];
    (1..).zip(structures).map(|(kind, (range, more))| {
        let place = [range.start as u32, range.len() as u32];
        let bar_id_and_padding = [0; 4];
        [&[kind][..], &bar_id_and_padding, place.as_bytes(), more].concat()
    })
}

/// What a reset clears.
struct Transport {
    device_feature_select: u32,
    driver_feature_select: u32,
    driver_features: [u32; 2],
    status: u8,
    queue_select: u16,
    queues: [Queue; QUEUES],
    isr: u8,
}

impl Transport {
    fn new() -> Self {
        Self {
            device_feature_select: 0,
            driver_feature_select: 0,
            driver_features: [0; _],
            status: 0,
            queue_select: 0,
            queues: [(); _].map(|()| Queue::new(QUEUE_SIZE).expect("the size is a power of two")),
            isr: 0,
        }
    }

    fn common(&self) -> Common {
        let queue = self.queues.get(usize::from(self.queue_select));
        let word = |words: &[u32], select| words.get(select as usize).copied().unwrap_or(0);
        let offered = [FEATURES as u32, (FEATURES >> 32) as u32];
        Common {
            device_feature_select: self.device_feature_select,
            device_feature: word(&offered, self.device_feature_select),
            driver_feature_select: self.driver_feature_select,
            driver_feature: word(&self.driver_features, self.driver_feature_select),
            config_msix_vector: NO_VECTOR,
            num_queues: QUEUES as u16,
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
            *self = Self::new();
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

pub struct VirtioFs {
    transport: Transport,
    config: DeviceConfig,
    server: fuse::Server,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl VirtioFs {
    /// The guest mounts it by `tag`, of at most 36 bytes.
    pub fn new(tag: &str, server: fuse::Server) -> Self {
        let mut config = DeviceConfig { tag: [0; _], num_request_queues: QUEUES as u32 - 1 };
        config.tag[..tag.len()].copy_from_slice(tag.as_bytes());
        Self { transport: Transport::new(), config, server, request: Vec::new(), reply: Vec::new() }
    }

    pub(super) fn interrupts(&self) -> bool {
        self.transport.isr != 0
    }

    pub(super) fn read(&mut self, offset: usize, size: u8) -> u64 {
        if COMMON.contains(&offset) {
            read_bytes(self.transport.common().as_bytes(), offset, size)
        } else if ISR.contains(&offset) {
            mem::take(&mut self.transport.isr).into()
        } else if DEVICE.contains(&offset) {
            read_bytes(self.config.as_bytes(), offset - DEVICE.start, size)
        } else {
            0
        }
    }

    pub(super) fn write(&mut self, offset: usize, size: u8, value: u64, bus: &mut Bus) {
        let (ok, broken) = (VIRTIO_CONFIG_S_DRIVER_OK as u8, VIRTIO_CONFIG_S_NEEDS_RESET as u8);
        if COMMON.contains(&offset) {
            self.transport.write_common(offset, size, value);
        } else if offset == NOTIFY.start
            && self.transport.status & (ok | broken) == ok
            && self.serve(value as usize, bus).is_none()
        {
            self.transport.status |= broken;
        }
    }

    /// `None` if the queue or one of its buffers is not sound.
    fn serve(&mut self, index: usize, bus: &mut Bus) -> Option<()> {
        /// The ring's flags and index, and then each entry.
        const USED_RING_BYTES: (u64, u64) = (4, 8);
        let memory = bus.memory().clone();
        let queue = self.transport.queues.get_mut(index).filter(|queue| queue.is_valid(&memory))?;
        let used = USED_RING_BYTES.0 + USED_RING_BYTES.1 * u64::from(queue.size());
        bus.wrote(queue.used_ring()..queue.used_ring() + used);
        // Replies can land on the ring itself, and so add requests for ever.
        for _ in 0..queue.size() {
            let Some(chain) = queue.pop_descriptor_chain(&memory) else { break };
            let head = chain.head_index();
            let (outputs, inputs): (Vec<_>, Vec<_>) = chain.partition(Descriptor::is_write_only);
            gather(&inputs, &mut self.request, bus)?;
            self.server.answer(&self.request, &mut self.reply);
            let written = scatter(&self.reply, &outputs, bus)?;
            queue.add_used(&memory, head, written as u32).ok()?;
            self.transport.isr |= ISR_QUEUE;
        }
        Some(())
    }
}

fn gather(buffers: &[Descriptor], request: &mut Vec<u8>, bus: &Bus) -> Option<()> {
    request.clear();
    for buffer in buffers {
        let start = request.len();
        let end = Some(start + buffer.len() as usize).filter(|&end| end <= fuse::MAX_REQUEST)?;
        request.resize(end, 0);
        bus.memory().read_slice(&mut request[start..], buffer.addr()).ok()?;
    }
    Some(())
}

/// Gives how much of the reply the buffers had room for.
fn scatter(reply: &[u8], buffers: &[Descriptor], bus: &mut Bus) -> Option<usize> {
    let mut rest = reply;
    for buffer in buffers {
        let part = rest.split_off(..rest.len().min(buffer.len() as usize))?;
        if !part.is_empty() {
            let start = buffer.addr().0;
            bus.wrote(start..start.checked_add(part.len() as u64)?);
            bus.memory().write_slice(part, buffer.addr()).ok()?;
        }
    }
    Some(reply.len() - rest.len())
}
