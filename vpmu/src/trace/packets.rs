//! The encodings of packets (SDM 3C, "Trace Packets and Data Types").

use crate::registers::is_canonical;

/// The packets that can hold an address, by their low bits.
#[derive(Clone, Copy)]
pub enum Target {
    Tip = 0x0D,
    Enable = 0x11,
    Disable = 0x01,
    Fup = 0x1D,
}

/// The outcomes in a TNT packet. Only the short one is made.
pub const TNT_BITS: u32 = 6;
/// No outcomes: a TNT has a set bit ahead of the oldest.
pub const NO_OUTCOMES: u64 = 1;

#[derive(Clone, Debug)]
pub struct Packets {
    pub bytes: Vec<u8>,
    /// Outcomes of branches, which go ahead of the next packet.
    pub outcomes: u64,
    /// None after a PSB. The manual allows 0 there, but perf's `intel_pt_psb_with_fup` expands the
    /// next address against the one before.
    last_ip: Option<u64>,
}

impl Packets {
    pub fn new() -> Self {
        Self { bytes: Vec::new(), outcomes: NO_OUTCOMES, last_ip: None }
    }

    /// Writes those of `outcomes` that fill packets, which must be at most eight. Returns the rest.
    #[inline(always)]
    pub fn gather(&mut self, outcomes: u64) -> u64 {
        let count = (outcomes | NO_OUTCOMES).ilog2();
        // Each step halves the groups, and puts the older half at the lower address.
        let mut groups = outcomes << (63 - count) << 1 >> (64 - 8 * TNT_BITS);
        for (bits, mask) in [(24, 0xFF_FFFF), (12, 0xFFF_0000_0FFF), (6, 0x3F_003F_003F_003F)] {
            groups = groups >> bits & mask | (groups & mask) << (bits / TNT_BITS * 8);
        }
        self.append(
            (groups << 1 | 0x8080_8080_8080_8080).to_le_bytes(),
            (count / TNT_BITS) as usize,
        );
        let left = count % TNT_BITS;
        1 << left | outcomes & ((1 << left) - 1)
    }

    #[inline]
    pub fn full_tnts(&mut self) {
        if self.outcomes >> TNT_BITS != 0 {
            self.outcomes = self.gather(self.outcomes);
        }
    }

    /// Writes every outcome.
    #[inline(always)]
    pub fn tnt(&mut self) {
        let outcomes = std::mem::replace(&mut self.outcomes, NO_OUTCOMES);
        let rest = self.gather(outcomes);
        self.append([(rest as u8) << 1], usize::from(rest != NO_OUTCOMES));
    }

    /// The first `size` of `bytes`, with no branch on that.
    #[inline(always)]
    fn append<const N: usize>(&mut self, bytes: [u8; N], size: usize) {
        let end = self.bytes.len() + size;
        self.bytes.extend_from_slice(&bytes);
        self.bytes.truncate(end);
    }

    /// `header`, and then so many of the low bytes of `payload`.
    #[inline(always)]
    fn put<const N: usize>(&mut self, header: [u8; N], payload: u64, size: usize) {
        self.tnt();
        let packet =
            header.iter().rfold(payload.into(), |rest: u128, &it| rest << 8 | u128::from(it));
        self.append(packet.to_le_bytes(), N + size);
    }

    /// With the address compressed against the last one.
    #[inline(always)]
    pub fn target(&mut self, kind: Target, ip: u64) {
        let (form, size) = match self.last_ip.replace(ip).map_or(u64::MAX, |last| ip ^ last) {
            ..0x1_0000 => (1, 2),
            0x1_0000..0x1_0000_0000 => (2, 4),
            _ if is_canonical(ip) => (3, 6),
            _ => (6, 8),
        };
        self.put([form << 5 | kind as u8], ip, size);
    }

    /// A TIP.PGD whose address is suppressed.
    pub fn disable(&mut self) {
        self.put([Target::Disable as u8], 0, 0);
    }

    pub fn psb(&mut self) {
        (0..8).for_each(|_| self.put([0x02, 0x82], 0, 0));
        self.last_ip = None;
    }

    pub fn psb_end(&mut self) {
        self.put([0x02, 0x23], 0, 0);
    }

    pub fn trace_stop(&mut self) {
        self.put([0x02, 0x83], 0, 0);
    }

    pub fn mode_exec(&mut self, code_bits: u8) {
        self.put([0x99, u8::from(code_bits == 32) << 1 | u8::from(code_bits == 64)], 0, 0);
    }

    pub fn pip(&mut self, cr3: u64) {
        self.put([0x02, 0x43], cr3 >> 5 << 1, 6);
    }

    pub fn ptw(&mut self, payload: u64, size: usize, has_fup: bool) {
        self.put([0x02, u8::from(has_fup) << 7 | u8::from(size == 8) << 5 | 0x12], payload, size);
    }

    pub fn cbr(&mut self, ratio: u8) {
        self.put([0x02, 0x03], ratio.into(), 2);
    }

    pub fn tsc(&mut self, tsc: u64) {
        self.put([0x19], tsc, 7);
    }

    /// `fast` is how far the TSC is past that tick of the crystal.
    pub fn tma(&mut self, crystal: u64, fast: u64) {
        self.put([0x02, 0x73], fast << 24 | crystal & 0xFFFF, 5);
    }

    #[inline]
    pub fn mtc(&mut self, periods: u64) {
        self.put([0x59], periods, 1);
    }

    /// Five bits and then seven at a time, each with a bit that says whether more follow.
    pub fn cyc(&mut self, cycles: u64) {
        let mut rest = cycles >> 5;
        self.put([(cycles as u8) << 3 | u8::from(rest != 0) << 2 | 0b11], 0, 0);
        while rest != 0 {
            let low = rest as u8;
            rest >>= 7;
            self.bytes.push(low << 1 | u8::from(rest != 0));
        }
    }
}
