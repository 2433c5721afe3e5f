//! A reader of packets, from the SDM's tables.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packet {
    Psb,
    PsbEnd,
    /// One outcome of a TNT.
    Taken(bool),
    Tip(u64),
    Pge(u64),
    Pgd(Option<u64>),
    Fup(u64),
    /// CS.D and CS.L.
    Mode(u64),
    Pip(u64),
    /// The payload, and its size.
    Ptw(u64, usize),
    TraceStop,
    Cbr(u64),
    Tsc(u64),
    /// The crystal clock, and the fast counter.
    Tma(u64, u64),
    Mtc(u64),
    Cyc(u64),
}

impl Packet {
    pub fn is_timing(self) -> bool {
        matches!(self, Self::Tsc(_) | Self::Tma(..) | Self::Mtc(_) | Self::Cyc(_))
    }
}

fn take(bytes: &mut &[u8], size: usize) -> u64 {
    let field = bytes.split_off(..size).expect("the last packet is whole");
    field.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

pub fn decode(mut bytes: &[u8]) -> Vec<Packet> {
    let (bytes, mut packets, mut last_ip) = (&mut bytes, Vec::new(), 0);
    while !bytes.is_empty() {
        let packet = match take(bytes, 1) {
            0x02 => extended(bytes),
            0x19 => Packet::Tsc(take(bytes, 7)),
            0x59 => Packet::Mtc(take(bytes, 1)),
            0x99 => Packet::Mode(take(bytes, 1)),
            0x01 => Packet::Pgd(None),
            header if header & 1 == 0 => {
                let bits = (1..header.ilog2()).rev();
                packets.extend(bits.map(|bit| Packet::Taken(header >> bit & 1 != 0)));
                continue;
            }
            header if header & 3 == 3 => {
                let (mut cycles, mut shift, mut goes_on) = (header >> 3, 5, header & 4 != 0);
                while goes_on {
                    let byte = take(bytes, 1);
                    (cycles, shift, goes_on) =
                        (cycles | byte >> 1 << shift, shift + 7, byte & 1 != 0);
                }
                Packet::Cyc(cycles)
            }
            header => {
                last_ip = match header >> 5 {
                    1 => last_ip >> 16 << 16 | take(bytes, 2),
                    2 => last_ip >> 32 << 32 | take(bytes, 4),
                    3 => ((take(bytes, 6) << 16) as i64 >> 16) as u64,
                    4 => last_ip >> 48 << 48 | take(bytes, 6),
                    6 => take(bytes, 8),
                    _ => panic!("the header {header:#x} has no address"),
                };
                match header & 0x1F {
                    0x0D => Packet::Tip(last_ip),
                    0x11 => Packet::Pge(last_ip),
                    0x01 => Packet::Pgd(Some(last_ip)),
                    0x1D => Packet::Fup(last_ip),
                    _ => panic!("the header {header:#x} is unknown"),
                }
            }
        };
        if packet == Packet::Psb {
            // perf cannot rely on its being 0.
            last_ip = u64::MAX;
        }
        packets.push(packet);
    }
    packets
}

fn extended(bytes: &mut &[u8]) -> Packet {
    match take(bytes, 1) {
        0x82 => {
            (0..7).for_each(|_| assert_eq!(take(bytes, 2), 0x8202));
            Packet::Psb
        }
        0x23 => Packet::PsbEnd,
        0x83 => Packet::TraceStop,
        0x43 => Packet::Pip(take(bytes, 6) >> 1 << 5),
        0x03 => Packet::Cbr(take(bytes, 2)),
        0x73 => Packet::Tma(take(bytes, 3), take(bytes, 2)),
        0x12 | 0x92 => Packet::Ptw(take(bytes, 4), 4),
        0x32 | 0xB2 => Packet::Ptw(take(bytes, 8), 8),
        other => panic!("the header 02 {other:02x} is unknown"),
    }
}
