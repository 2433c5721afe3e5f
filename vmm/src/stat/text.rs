//! Setting out a report for people, as plain text or as Markdown.

use std::fmt::Write;

pub enum Block {
    Paragraph(String),
    /// The first row is the header. `numbers` says which columns are flush right.
    Table {
        rows: Vec<Vec<String>>,
        numbers: Vec<bool>,
    },
}

/// Spells out what a terminal would act on, and what XML forbids.
pub fn visible(text: &str) -> String {
    let is_hidden = |letter: char| {
        letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}' | '\u{FFFE}' | '\u{FFFF}')
    };
    let spelt = |it: char| if is_hidden(it) { it.escape_default().to_string() } else { it.into() };
    text.chars().map(spelt).collect()
}

/// With commas between the thousands.
pub fn number(count: u64) -> String {
    match count / 1000 {
        0 => count.to_string(),
        thousands => format!("{},{:03}", number(thousands), count % 1000),
    }
}

pub fn plain(blocks: &[Block]) -> String {
    let mut text = String::new();
    for block in blocks {
        text.push('\n');
        match block {
            Block::Paragraph(words) => _ = writeln!(text, "{}", visible(words)),
            Block::Table { rows, numbers } => {
                let width = |column: usize| {
                    rows.iter().map(|row| visible(&row[column]).chars().count()).max()
                };
                for row in rows {
                    let cells =
                        row.iter().map(|cell| visible(cell)).enumerate().map(|(column, cell)| {
                            let width = width(column).unwrap_or(0).min(u16::MAX.into());
                            if numbers[column] {
                                format!("  {cell:>width$}")
                            } else {
                                format!("  {cell:width$}")
                            }
                        });
                    _ = writeln!(text, "{}", String::from_iter(cells).trim_end());
                }
            }
        }
    }
    text
}

pub fn markdown(blocks: &[Block]) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let parts = blocks.iter().map(|block| match block {
        Block::Paragraph(words) => inert(words) + "\n",
        Block::Table { rows, numbers } => {
            let mut lines = Vec::from_iter(
                rows.iter().map(|row| line(row.iter().map(|it| inert(it)).collect())),
            );
            let rules =
                numbers.iter().map(|&is_number| if is_number { "---:" } else { "---" }.into());
            lines.insert(1, line(rules.collect()));
            lines.concat()
        }
    });
    Vec::from_iter(parts).join("\n")
}

/// Text that Markdown, and GitHub's additions to it, show as it is.
fn inert(text: &str) -> String {
    let letters = Vec::from_iter(visible(text).chars());
    let mut inert = String::new();
    for (at, &letter) in letters.iter().enumerate() {
        let is_other = |other: &&char| **other != '_';
        let neighbours =
            || [letters[..at].iter().rfind(is_other), letters[at..].iter().find(is_other)];
        let is_harmless = match letter {
            '_' => neighbours().iter().all(|it| it.is_some_and(|it| it.is_alphanumeric())),
            ':' => letters.get(at + 1) != Some(&'/'),
            '.' => !letters[..at].ends_with(&['w'; 3]),
            _ => !r"\`*[]|~$#!".contains(letter),
        };
        match letter {
            '<' => inert.push_str("&lt;"),
            '>' => inert.push_str("&gt;"),
            '&' => inert.push_str("&amp;"),
            // GitHub finds a mention after it has undone all escapes.
            '@' => inert.push_str("@&#8203;"),
            _ if is_harmless => inert.push(letter),
            _ => inert.extend(['\\', letter]),
        }
    }
    inert
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text() {
        let name = "a_b | __c__<img>[x](http://y)\n\x1b[2J";
        assert_eq!(visible(name), r"a_b | __c__<img>[x](http://y)\n\u{1b}[2J");
        assert_eq!(inert(name), r"a_b \| \_\_c\_\_&lt;img&gt;\[x\](http\://y)\\n\\u{1b}\[2J");
    }
}
