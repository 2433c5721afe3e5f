//! The settings of `--pmu`.

use std::fmt;
use std::ops::RangeInclusive;

use timing::Departures;
use vpmu::{Config, ConfigError};

const KEYS: [&str; 10] = [
    "width",
    "counters",
    "full-width-writes",
    "skid",
    "l1d",
    "l2",
    "l3",
    "memory-latency",
    "mispredict-penalty",
    "thinning",
];
/// Far more than any processor's latency or penalty.
const MOST_CYCLES: u32 = 100_000;
const THINNINGS: RangeInclusive<u32> = 1..=1000;

/// One `KEY=VALUE`: a way in which the PMU departs from the model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Width(u32),
    Counters(u32),
    FullWidthWrites(bool),
    Skid { least: u32, most: u32 },
    CacheSize { level: u32, bytes: u64 },
    MemoryLatency(u32),
    MispredictionPenalty(u32),
    Thinning(u32),
}

impl Departure {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        let (key, value) = text.split_once('=').unwrap_or((&text, ""));
        let (key, value) = (key.trim(), value.trim());
        let number = || value.parse().map_err(|_| format!("expected {key}=NUMBER"));
        let cycles = || {
            let cycles = value.parse().ok().filter(|&cycles| cycles <= MOST_CYCLES);
            cycles.ok_or_else(|| format!("expected {key}=CYCLES, from 0 to {MOST_CYCLES}"))
        };
        let cache = |level| match parse_size::Config::new().with_binary().parse_size(value) {
            Ok(bytes) => Ok(Self::CacheSize { level, bytes }),
            Err(_) => Err(format!("expected {key}=SIZE, such as 48K or 16MiB")),
        };
        match key {
            "l1d" | "l1" => cache(1),
            "l2" => cache(2),
            "l3" => cache(3),
            "memory-latency" => cycles().map(Self::MemoryLatency),
            "mispredict-penalty" => cycles().map(Self::MispredictionPenalty),
            "thinning" => match value.parse() {
                Ok(most) if THINNINGS.contains(&most) => Ok(Self::Thinning(most)),
                _ => Err(format!("expected {key}=NUMBER, from 1 to {}", THINNINGS.end())),
            },
            "width" => number().map(Self::Width),
            "counters" => number().map(Self::Counters),
            "full-width-writes" => match value {
                "" | "on" | "yes" | "true" | "1" => Ok(Self::FullWidthWrites(true)),
                "off" | "no" | "false" | "0" => Ok(Self::FullWidthWrites(false)),
                _ => Err(format!("expected {key}=on or {key}=off")),
            },
            "skid" => {
                let range = value.split_once("..=").or(value.split_once(".."));
                let (least, most) = range.unwrap_or((value, value));
                match (least.trim().parse(), most.trim().parse()) {
                    (Ok(least), Ok(most)) => Ok(Self::Skid { least, most }),
                    _ => Err("expected skid=NUMBER or skid=LEAST..MOST, in instructions".into()),
                }
            }
            _ => Err(unknown_key(key)),
        }
    }

    pub fn apply(self, config: Config) -> Result<Config, ConfigError> {
        match self {
            Self::Width(bits) => config.with_width(bits),
            Self::Counters(count) => config.with_counters(count),
            Self::FullWidthWrites(offered) => config.with_full_width_writes(offered),
            Self::Skid { least, most } => config.with_skid(least..=most),
            Self::CacheSize { level, bytes } => config.with_cache_size(level, bytes),
            Self::MemoryLatency(_) | Self::MispredictionPenalty(_) | Self::Thinning(_) => {
                Ok(config)
            }
        }
    }

    pub fn apply_to_timing(self, others: Departures) -> Departures {
        match self {
            Self::MemoryLatency(cycles) => Departures { memory_latency: Some(cycles), ..others },
            Self::MispredictionPenalty(cycles) => {
                Departures { misprediction_penalty: Some(cycles), ..others }
            }
            Self::Thinning(most) => Departures { thinning: Some(most), ..others },
            _ => others,
        }
    }
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Width(bits) => write!(f, "width={bits}"),
            Self::Counters(count) => write!(f, "counters={count}"),
            Self::FullWidthWrites(on) => {
                write!(f, "full-width-writes={}", if on { "on" } else { "off" })
            }
            Self::Skid { least, most } => write!(f, "skid={least}..{most}"),
            Self::CacheSize { level: 1, bytes } => write!(f, "l1d={bytes}"),
            Self::CacheSize { level, bytes } => write!(f, "l{level}={bytes}"),
            Self::MemoryLatency(cycles) => write!(f, "memory-latency={cycles}"),
            Self::MispredictionPenalty(cycles) => write!(f, "mispredict-penalty={cycles}"),
            Self::Thinning(most) => write!(f, "thinning={most}"),
        }
    }
}

fn unknown_key(key: &str) -> String {
    /// The similarity from which clap suggests an option.
    const SIMILAR: f64 = 0.7;
    let scores = KEYS.iter().map(|known| (strsim::jaro(key, known), known));
    match scores.filter(|(score, _)| *score > SIMILAR).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, known)) => format!("there is no key '{key}'; did you mean '{known}'?"),
        None => format!("there is no key '{key}'; the keys are {}", KEYS.join(", ")),
    }
}
