//! GPT-2's byte-pair encoding. Its tokens are numbered in the order in which they were merged.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};

pub struct Vocabulary(HashMap<Vec<u8>, i64>);

impl Vocabulary {
    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read(path).with_context(|| path.display().to_string())?;
        let spelled: HashMap<String, i64> = serde_json::from_slice(&text)?;
        // The file spells the bytes that do not print as the characters from U+0100 on.
        let unprintable: Vec<u8> = (0..=32).chain(127..=160).chain([173]).collect();
        let byte =
            |c: char| u8::try_from(c).ok().or_else(|| unprintable.get(c as usize - 256).copied());
        let bytes = |token: &str| token.chars().filter_map(byte).collect();
        Ok(Self(spelled.iter().map(|(token, &id)| (bytes(token), id)).collect()))
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<i64>> {
        let mut ids = Vec::new();
        while !text.is_empty() {
            let (word, rest) = text.split_at(find_first_word_end(text));
            let mut parts: Vec<Vec<u8>> = word.bytes().map(|byte| vec![byte]).collect();
            let merged =
                |(index, pair): (usize, &[Vec<u8>])| Some((self.0.get(&pair.concat())?, index));
            while let Some((_, index)) = parts.windows(2).enumerate().filter_map(merged).min() {
                let second = parts.remove(index + 1);
                parts[index].extend(second);
            }
            for part in parts {
                ids.push(*self.0.get(&part).context("the vocabulary lacks a byte")?);
            }
            text = rest;
        }
        Ok(ids)
    }

    pub fn decode(&self, ids: &[i64]) -> String {
        let tokens: HashMap<_, _> = self.0.iter().map(|(token, id)| (id, token)).collect();
        let bytes: Vec<u8> =
            ids.iter().flat_map(|id| tokens.get(id)).flat_map(|t| t.iter().copied()).collect();
        String::from_utf8_lossy(&bytes).into()
    }
}

/// The length of a suffix such as `'ll`, or of a run of one kind of character with the space before it.
fn find_first_word_end(text: &str) -> usize {
    let suffixes = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"];
    if let Some(suffix) = suffixes.iter().find(|&suffix| text.starts_with(suffix)) {
        return suffix.len();
    }
    let kind = |c: char| (c.is_alphabetic(), c.is_numeric(), c.is_whitespace());
    let word = text.strip_prefix(' ').unwrap_or(text);
    let first = word.chars().next().filter(|c| !c.is_whitespace());
    let rest = match first {
        Some(first) => word.trim_start_matches(|c| kind(c) == kind(first)),
        None => text.trim_start(),
    };
    let end = text.len() - rest.len();
    // The last of several spaces goes with what follows.
    let last = text[..end].char_indices().last().map_or(0, |(index, _)| index);
    if first.is_none() && !rest.is_empty() && last > 0 { last } else { end }
}

#[test]
fn text_is_split_into_words_as_in_gpt2() {
    let words = ["We", "'ll", " ", " pay", " $", "12", ".", "5", "\n", "\n", "é", "  "];
    let mut text = &words.concat()[..];
    for word in words {
        assert_eq!(&text[..find_first_word_end(text)], word);
        text = &text[word.len()..];
    }
}
