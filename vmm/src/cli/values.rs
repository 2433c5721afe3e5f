//! Sizes, durations and counts as people write them.

use std::time::Duration;

use crate::devices::MAX_CPUS;
use crate::layout::{MIB, PAGE_SIZE};
use crate::memory::{MAX_SIZE, MIN_SIZE, Size};
use crate::seed::Seed;

/// Every unit is a power of 1024, and a bare number is MiB, as in QEMU.
pub fn memory(text: &str) -> Result<u64, String> {
    let units = parse_size::Config::new().with_binary().with_default_factor(MIB);
    match units.parse_size(text.trim()) {
        Ok(size @ MIN_SIZE..=MAX_SIZE) => Ok(size.next_multiple_of(PAGE_SIZE)),
        Ok(_) | Err(parse_size::Error::PosOverflow) => Err(format!(
            "a guest can have {} to {} of memory (a bare number is MiB)",
            Size(MIN_SIZE),
            Size(MAX_SIZE)
        )),
        Err(_) => Err("expected a size such as 512M or 2GiB".into()),
    }
}

pub fn cpus(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_CPUS).contains(count));
    count.ok_or_else(|| format!("a guest can have 1 to {MAX_CPUS} CPUs"))
}

pub fn seed(text: &str) -> Result<Seed, String> {
    let text = text.trim().to_lowercase();
    let (digits, radix) = text.strip_prefix("0x").map_or((&*text, 10), |digits| (digits, 16));
    let seed = u64::from_str_radix(digits, radix).map(Seed);
    seed.map_err(|_| "expected a number from 0 to 2^64 - 1, such as 7 or 0xbeef".into())
}

/// A bare number is seconds, as for timeout(1).
pub fn timeout(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_hours(365 * 24);
    // In lower case, since humantime would take 10M for ten months.
    let text = text.trim().to_lowercase();
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    match humantime::parse_duration(&format!("{text}{unit}")) {
        Ok(duration) if !duration.is_zero() && duration <= LONGEST => Ok(duration),
        Ok(_) => Err("a timeout is more than zero and at most 365 days".into()),
        Err(_) => Err("expected a duration such as 90s, 10m or 1h30m".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_in_any_spelling() {
        for text in ["512M", "512m", "512", "512MB", "512 MiB", "0.5G", "524288k", " 512mib "] {
            assert_eq!(memory(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(memory("2GiB"), Ok(2 << 30));
    }

    #[test]
    fn durations_take_units_or_are_seconds() {
        for text in ["90s", "90", "90S", "1m30s", "1M 30s", "1.5m", "90 seconds", "90.0"] {
            assert_eq!(timeout(text), Ok(Duration::from_secs(90)), "{text}");
        }
    }
}
