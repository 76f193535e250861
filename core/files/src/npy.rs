//! NumPy's `.npy` format, versions 1 to 3, as `numpy.lib.format` describes it.
//!
//! The npyz crate rejects Python 2's headers and overflows on a corrupt shape, so the header's three
//! fields are read here.

use std::io::{self, Read, Write};

use einsmith_core::{DType, Element};
use itertools::Itertools;
use serde::Deserialize;

use crate::array::{Array, Description};
use crate::bytes::read_bytes;
use crate::error::create_data_error;
use crate::float8::Float8;
use crate::stored::StoredType;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// The limit of version 1. Only records of very many fields need more.
const MAX_HEADER_BYTES: usize = u16::MAX as usize;
const DATA_ALIGNMENT: usize = 64;
const ELEMENTS_PER_WRITE: usize = 1 << 16;

const CODES: [(&str, StoredType); 14] = [
    ("b1", StoredType::Bool),
    ("i1", StoredType::I8),
    ("i2", StoredType::I16),
    ("i4", StoredType::Native(DType::I32)),
    ("i8", StoredType::Native(DType::I64)),
    ("u1", StoredType::U8),
    ("u2", StoredType::U16),
    ("u4", StoredType::U32),
    ("u8", StoredType::U64),
    ("f2", StoredType::Native(DType::F16)),
    ("f4", StoredType::Native(DType::F32)),
    ("f8", StoredType::Native(DType::F64)),
    ("c8", StoredType::Native(DType::C64)),
    ("c16", StoredType::Native(DType::C128)),
];

/// What NumPy writes for the types of ml_dtypes. It cannot load them again, so they are only read.
const ML_DTYPES_CODES: [(&str, StoredType); 2] =
    [("V2", StoredType::Native(DType::Bf16)), ("f1", StoredType::Float8(Float8::E5M2))];

#[derive(Deserialize)]
struct Header {
    descr: serde_json::Value,
    fortran_order: bool,
    shape: Vec<usize>,
}

pub fn read_array(reader: &mut dyn Read) -> io::Result<Array> {
    let length_bytes = match read_bytes(reader, MAGIC.len() + 2, "header")?.strip_prefix(MAGIC) {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => {
            return Err(create_data_error(format!("unknown .npy version {major}.{minor}")));
        }
        _ => return Err(create_data_error("this is not a .npy array")),
    };
    let length = read_bytes(reader, length_bytes, "header")?;
    let length = length.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
    if length > MAX_HEADER_BYTES {
        return Err(create_data_error(format!(
            "the header has {length} bytes; the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let json = to_json(&String::from_utf8_lossy(&read_bytes(reader, length, "header")?));
    let Header { descr, fortran_order, shape } = serde_json::from_str(&json)
        .map_err(|cause| create_data_error(format!("the header is malformed: {cause}")))?;
    let descr = descr.as_str().ok_or_else(|| create_data_error("it holds records, not numbers"))?;
    let stored = parse_descr(descr)?;
    let native_order = cfg!(target_endian = "big") && !descr.starts_with('<');
    let big_endian = descr.starts_with('>') || native_order;
    Array::read(reader, Description { stored, shape, column_major: fortran_order, big_endian })
}

/// Rewrites the header's Python literal. Only the names of a record's fields may be altered.
fn to_json(literal: &str) -> String {
    let compact: String = literal.split_whitespace().collect();
    let spellings = [("'", "\""), ("(", "["), (")", "]"), ("True", "true"), ("False", "false")];
    // Python 2 ended a long integer with L, and Python allows a trailing comma.
    let endings = [("L,", ","), ("L]", "]"), (",]", "]"), (",}", "}")];
    spellings.iter().chain(&endings).fold(compact, |text, (from, to)| text.replace(from, to))
}

fn parse_descr(descr: &str) -> io::Result<StoredType> {
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    if let Some(&(_, stored)) = CODES.iter().chain(&ML_DTYPES_CODES).find(|entry| entry.0 == code) {
        return Ok(stored);
    }
    let reason = match code.as_bytes() {
        b"V1" => "does not identify an 8-bit format: save it as .safetensors or as float32",
        [b'O', ..] => "is pickled Python objects, which are never loaded",
        [b'U' | b'S', ..] => "is text, not numbers",
        [b'f' | b'c', ..] => "is not supported: convert it to float64 or complex128",
        _ => "is not a type of number",
    };
    Err(create_data_error(format!("dtype {descr:?} {reason}")))
}

pub fn write_array<T: Element>(
    out: &mut dyn Write,
    shape: &[usize],
    elements: &[T],
) -> io::Result<()> {
    let find_code = |dtype| CODES.iter().find(|(_, stored)| *stored == StoredType::Native(dtype));
    let Some((code, _)) = find_code(T::DTYPE) else {
        write_header(out, "f4", shape)?;
        return elements.chunks(ELEMENTS_PER_WRITE).try_for_each(|chunk| {
            out.write_all(bytemuck::cast_slice(&chunk.iter().map(|x| x.widen()).collect_vec()))
        });
    };
    write_header(out, code, shape)?;
    out.write_all(bytemuck::cast_slice(elements))
}

fn write_header(out: &mut dyn Write, code: &str, shape: &[usize]) -> io::Result<()> {
    let order = if cfg!(target_endian = "big") { '>' } else { '<' };
    let shape = shape.iter().join(", ") + if shape.len() == 1 { "," } else { "" };
    let text =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The magic, the version and the length come first, and a newline ends the padding.
    let prefix_bytes = MAGIC.len() + 4;
    let length = (prefix_bytes + text.len() + 1).next_multiple_of(DATA_ALIGNMENT) - prefix_bytes;
    let text = format!("{text:<0$}\n", length - 1);
    out.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes(), text.as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_header(text: &str) -> io::Result<Array> {
        let length = (text.len() as u16).to_le_bytes();
        read_array(&mut &[MAGIC, &[1, 0], &length, text.as_bytes(), &[0; 16]].concat()[..])
    }

    #[test]
    fn header_keys_may_have_any_order_and_spacing() {
        let array = read_header(r#"{"shape":(2,),"fortran_order":False,"descr":"<f8"}"#).unwrap();
        assert_eq!((array.shape(), array.stored), (&[2][..], StoredType::Native(DType::F64)));
    }

    #[test]
    fn a_corrupt_shape_is_rejected_without_allocating_it() {
        for (shape, message) in [
            ("(1099511627776,)", "the data ends after 16 of 4398046511104 bytes"),
            ("(1099511627776, 1099511627776)", "is too large"),
            ("(-1,)", "the header is malformed"),
        ] {
            let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}");
            let error = read_header(&text).err().unwrap().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
