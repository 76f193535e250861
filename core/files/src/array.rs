//! A tensor as a file stores it.

use std::io::{self, Read};

use bytemuck::{Pod, pod_read_unaligned};
use einsmith_core::{C64, DType, Device, Element, Error, Result, Scalar, Tensor, with_element};
use einsmith_ir::numerics::convert_integer;
use itertools::Itertools;

use crate::bytes::{Bytes, read_bytes};
use crate::error::create_data_error;
use crate::stored::{StoredType, promote_types};

/// How the bytes of a tensor are arranged.
pub(crate) struct Description {
    pub stored: StoredType,
    pub shape: Vec<usize>,
    pub column_major: bool,
    pub big_endian: bool,
}

/// A tensor that was read from a file, in the element type that the file has.
pub struct Array {
    pub(crate) stored: StoredType,
    shape: Vec<usize>,
    column_major: bool,
    /// In the host's byte order.
    bytes: Bytes,
}

impl Array {
    pub(crate) fn read(reader: &mut dyn Read, description: Description) -> io::Result<Self> {
        let Description { stored, shape, column_major, big_endian } = description;
        let len = shape.iter().try_fold(stored.bytes(), |len, &extent| len.checked_mul(extent));
        let len = len.ok_or_else(|| create_data_error(format!("shape {shape:?} is too large")))?;
        let mut bytes = read_bytes(reader, len, "data")?;
        if big_endian != cfg!(target_endian = "big") {
            bytes.chunks_exact_mut(stored.component_bytes()).for_each(<[u8]>::reverse);
        }
        Ok(Self { stored, shape, column_major, bytes })
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Moves the elements to `device`, converted to `T` as `as` would.
    ///
    /// [`common_dtype`](crate::common_dtype) names the `T` that NumPy would choose. A `u64` that an
    /// integer `T` cannot hold is an error.
    pub fn into_tensor<T: Element>(mut self, device: &Device) -> Result<Tensor<T>> {
        if self.column_major {
            self.shape.reverse();
        }
        let tensor = match bytemuck::try_cast_slice::<u8, T>(&self.bytes) {
            Ok(_) if self.stored == StoredType::Native(T::DTYPE) => {
                device.tensor_from_owned(&self.shape, self.bytes)?
            }
            _ => device.tensor_from_slice(&self.shape, &self.convert_elements()?)?,
        };
        match self.column_major {
            true => tensor.permute((0..tensor.rank()).rev().collect_vec()),
            false => Ok(tensor),
        }
    }

    fn convert_elements<T: Element>(&self) -> Result<Vec<T>> {
        match self.stored {
            StoredType::Bool => self.map_values(|value: u8| from_integer((value != 0).into())),
            StoredType::I8 => self.map_values(|value: i8| from_integer(value.into())),
            StoredType::I16 => self.map_values(|value: i16| from_integer(value.into())),
            StoredType::U8 => self.map_values(|value: u8| from_integer(value.into())),
            StoredType::U16 => self.map_values(|value: u16| from_integer(value.into())),
            StoredType::U32 => self.map_values(|value: u32| from_integer(value.into())),
            StoredType::U64 if !T::DTYPE.is_integer() => {
                self.map_values(|value: u64| from_real(convert_integer(value, T::DTYPE)))
            }
            StoredType::U64 => match self
                .iter_values()
                .find(|&value: &u64| i64::try_from(value).is_err())
            {
                Some(value) => Err(Error::Limit(format!("the u64 value {value} does not fit i64"))),
                None => self.map_values(from_integer),
            },
            StoredType::Float8(format) => {
                let table: [T; 256] =
                    std::array::from_fn(|byte| from_real(format.decode(byte as u8)));
                self.map_values(|byte: u8| table[usize::from(byte)])
            }
            StoredType::Native(DType::I64) => self.map_values(from_integer),
            StoredType::Native(dtype) => {
                with_element!(dtype, S => self.map_values(|value: S| T::from_complex(value.to_complex())))
            }
        }
    }

    fn iter_values<S: Pod>(&self) -> impl ExactSizeIterator<Item = S> {
        self.bytes.chunks_exact(size_of::<S>()).map(pod_read_unaligned)
    }

    fn map_values<S: Pod, T>(&self, convert: impl Fn(S) -> T) -> Result<Vec<T>> {
        let (values, mut elements) = (self.iter_values(), Vec::new());
        let bytes = values.len().saturating_mul(size_of::<T>());
        (elements.try_reserve_exact(values.len()))
            .map_err(|_| Error::OutOfMemory { device: "host".into(), bytes })?;
        elements.extend(values.map(convert));
        Ok(elements)
    }
}

fn from_real<T: Element>(value: f64) -> T {
    T::from_complex(C64::from(value))
}

/// An `i64` is converted to another integer directly, because a float would round it.
fn from_integer<T: Element>(value: i64) -> T {
    match T::DTYPE {
        DType::I32 => Scalar::new(value as i32).get(),
        DType::I64 => Scalar::new(value).get(),
        _ => from_real(convert_integer(value, T::DTYPE)),
    }
}

/// The type in which `arrays` are computed together.
///
/// It is NumPy's `result_type`, except that an integer type other than `i64` becomes `i32` if that
/// holds it and `i64` if not. f16 with bf16 gives f32, and so do 8-bit floats alone.
pub fn common_dtype(arrays: &[Array]) -> DType {
    promote_types(&arrays.iter().map(|array| array.stored).collect::<Vec<_>>())
}
