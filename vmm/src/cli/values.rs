//! Sizes, durations, dates and counts as people write them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use super::{Date, Disk};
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

/// As `date -I`, `date --rfc-3339` and `date +@%s` print it. With no offset it is in UTC.
pub fn date(text: &str) -> Result<Date, String> {
    /// 2200-01-01. Linux refuses a date near the end of its 64 bits of nanoseconds, in 2262.
    const END: Duration = Duration::from_secs(7_258_118_400);
    let text = text.trim().to_uppercase();
    if text == "NOW" {
        return Ok(Date::Now);
    }
    let since_1970 = match text.strip_prefix('@') {
        Some(seconds) => seconds.parse().ok().map(Duration::from_secs),
        None => calendar_date(&text),
    };
    match since_1970.filter(|&since| since < END) {
        Some(since) => Ok(Date::At(SystemTime::UNIX_EPOCH + since)),
        None => Err("expected now, or a date from 1970 to 2199 such as 2026-03-01, \
                     2026-03-01T12:00:00Z or @1772366400"
            .into()),
    }
}

fn calendar_date(text: &str) -> Option<Duration> {
    let (day, rest) = text.split_once(['T', ' ']).unwrap_or((text, "00:00"));
    let (time, zone) = rest.split_at(rest.find(['Z', 'U', '+', '-']).unwrap_or(rest.len()));
    let time = time.trim().replace(',', ".");
    let seconds = if time.len() == "00:00".len() { ":00" } else { "" };
    let local = humantime::parse_rfc3339(&format!("{day}T{time}{seconds}Z")).ok()?;
    let local = local.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    if matches!(zone, "" | "Z" | "UTC") {
        return Some(local);
    }
    let digits = zone.strip_prefix(['+', '-'])?.replace(':', "");
    let (hours, minutes) = digits.split_at_checked(2)?;
    let hours = hours.parse().ok().filter(|&hours: &u64| hours < 24)?;
    let minutes = format!("0{minutes}").parse().ok().filter(|&minutes: &u64| minutes < 60)?;
    let offset = Duration::from_mins(60 * hours + minutes);
    if zone.starts_with('+') { local.checked_sub(offset) } else { Some(local + offset) }
}

/// Any other comma is part of the file's name.
pub fn disk(text: OsString) -> Disk {
    let bytes = text.as_bytes();
    let (path, writable) = match bytes.split_last_chunk::<3>() {
        Some((path, mode)) if mode.eq_ignore_ascii_case(b",ro") => (path, false),
        Some((path, mode)) if mode.eq_ignore_ascii_case(b",rw") => (path, true),
        _ => (bytes, true),
    };
    Disk { path: OsStr::from_bytes(path).into(), writable }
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
    fn dates_are_read_as_date_prints_them() {
        let midnight = Date::At(SystemTime::UNIX_EPOCH + Duration::from_secs(1_709_164_800));
        for text in [
            "2024-02-29",
            "2024-02-29 00:00",
            "2024-02-29t00:00:00z",
            "2024-02-29 00:00:00 UTC",
            "2024-02-29T05:30:00+05:30",
            "2024-02-28 19:00:00 -0500",
            "2024-02-29T01:00:00,000000000+01",
            "@1709164800",
        ] {
            assert_eq!(date(text), Ok(midnight), "{text}");
        }
        for text in ["", "2023-02-29", "1969-12-31", "2200-01-01", "@-1", "2024-02-29T00:00+25"] {
            assert!(date(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_take_units_or_are_seconds() {
        for text in ["90s", "90", "90S", "1m30s", "1M 30s", "1.5m", "90 seconds", "90.0"] {
            assert_eq!(timeout(text), Ok(Duration::from_secs(90)), "{text}");
        }
    }
}
