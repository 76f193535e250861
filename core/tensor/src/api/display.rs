//! Printing a tensor as NumPy prints an array.

use std::fmt;

use einsmith_ir::layout::Layout;
use einsmith_ir::{C64, Element, Result};

use super::tensor::Tensor;

/// Above this many elements, only `EDGE_ITEMS` at each end of a long axis are shown.
const SUMMARY_THRESHOLD: usize = 1000;
const EDGE_ITEMS: usize = 3;

/// A tensor that would still show more elements than this prints only its type and shape.
const MAX_SHOWN_ELEMENTS: usize = 100_000;

const LINE_WIDTH: usize = 75;
const DIGITS: usize = 8;

/// Only the elements that are shown are copied from the device. A precision limits the decimals.
impl<T: Element> fmt::Display for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_elided = |extent: usize| self.len() > SUMMARY_THRESHOLD && extent > 2 * EDGE_ITEMS;
        let axes = self
            .shape()
            .iter()
            .map(|&n| if is_elided(n) { (2 * EDGE_ITEMS, true) } else { (n, false) });
        let axes: Vec<_> = axes.collect();
        match axes.iter().map(|axis| axis.0).product() {
            0 => return f.write_str("[]"),
            1..=MAX_SHOWN_ELEMENTS => {}
            _ => return write!(f, "{self:?}"),
        }
        match self.download_shown_elements(is_elided) {
            Ok(elements) => write_axes(
                f,
                &format_elements(&elements, f.precision().unwrap_or(DIGITS)),
                &axes,
                0,
            ),
            // Returning an error would make `println!` panic.
            Err(error) => write!(f, "{self:?}, which cannot be read: {error}"),
        }
    }
}

impl<T: Element> Tensor<T> {
    fn download_shown_elements(&self, is_elided: impl Fn(usize) -> bool) -> Result<Vec<T>> {
        let axes = self.view.layout.axes().flat_map(|(extent, stride)| match is_elided(extent) {
            true => [(2, (extent - EDGE_ITEMS) as isize * stride), (EDGE_ITEMS, stride)],
            false => [(1, 0), (extent, stride)],
        });
        let (shape, strides) = axes.filter(|axis| axis.0 > 1).unzip();
        let layout = Layout { shape, strides, offset: self.view.layout.offset };
        Self::new(self.view.with_layout(layout)).to_vec()
    }
}

/// The text of each element. All have one width.
fn format_elements<T: Element>(elements: &[T], digits: usize) -> Vec<String> {
    if T::DTYPE.is_integer() {
        return align_decimal_points(
            elements.iter().map(|element| (element.to_string(), String::new())).collect(),
        );
    }
    let component = |component: fn(C64) -> f64| {
        elements.iter().map(|x| component(x.to_complex())).collect::<Vec<_>>()
    };
    let real = align_decimal_points(format_decimals::<T::Real>(&component(|z| z.re), digits));
    if !T::DTYPE.is_complex() {
        return real;
    }
    let imaginary = format_decimals::<T::Real>(&component(|z| z.im), digits).into_iter().map(
        |(integer, fraction)| {
            (if integer.starts_with('-') { integer } else { format!("+{integer}") }, fraction + "j")
        },
    );
    real.into_iter()
        .zip(align_decimal_points(imaginary.collect()))
        .map(|(re, im)| re + &im)
        .collect()
}

/// The integer and fraction text of each value, with the fewest decimals that identify it in `T`.
fn format_decimals<T: Element>(values: &[f64], max_digits: usize) -> Vec<(String, String)> {
    let magnitudes = values
        .iter()
        .map(|value| value.abs())
        .filter(|magnitude| magnitude.is_finite() && *magnitude > 0.0);
    let (min, max) =
        magnitudes.fold((f64::MAX, 0f64), |(a, b), magnitude| (a.min(magnitude), b.max(magnitude)));
    let is_scientific = max >= 1e8 || min < 1e-4 || max / min > 1e3;
    let text = |value: f64, digits: usize| match is_scientific {
        true => format!("{value:.digits$e}"),
        false => format!("{value:.digits$}"),
    };
    let count_required_digits = |value: f64| {
        let read = |digits: usize| text(value, digits).parse::<f64>().unwrap_or(value);
        let rounded = read(max_digits);
        let is_enough = |&digits: &usize| {
            read(digits) == rounded || T::from_complex(read(digits).into()).to_complex().re == value
        };
        if value.is_finite() { (0..max_digits).find(is_enough).unwrap_or(max_digits) } else { 0 }
    };
    let shared = is_scientific
        .then(|| values.iter().map(|&value| count_required_digits(value)).max())
        .flatten();
    let numbers = values.iter().map(|&value| {
        let text =
            text(value, shared.unwrap_or_else(|| count_required_digits(value))).to_lowercase();
        if !value.is_finite() {
            return (text, String::new());
        }
        let (number, exponent) = text.split_once('e').unwrap_or((&text, ""));
        let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
        let exponent =
            exponent.parse().map(|power: i32| format!("e{power:+03}")).unwrap_or_default();
        (integer.into(), format!(".{fraction}{exponent}"))
    });
    numbers.collect()
}

/// Aligns the values at their decimal points. One with no fraction, such as `nan`, is
/// right-aligned.
fn align_decimal_points(numbers: Vec<(String, String)>) -> Vec<String> {
    let after = numbers.iter().map(|number| number.1.len()).max().unwrap_or(0);
    let padded = |(integer, fraction): (String, String)| match fraction.is_empty() {
        true => integer,
        false => format!("{integer}{fraction:<after$}"),
    };
    let texts: Vec<_> = numbers.into_iter().map(padded).collect();
    let width = texts.iter().map(String::len).max().unwrap_or(0);
    texts.into_iter().map(|text| format!("{text:>width$}")).collect()
}

/// Each of `axes` is the number of entries shown, and whether the middle ones are elided.
fn write_axes(
    f: &mut fmt::Formatter<'_>,
    texts: &[String],
    axes: &[(usize, bool)],
    depth: usize,
) -> fmt::Result {
    let Some((&(shown, is_elided), inner)) = axes.split_first() else {
        return f.write_str(&texts[0]);
    };
    let mut entries: Vec<_> = texts.chunks(texts.len() / shown).map(Some).collect();
    entries.splice(shown / 2..shown / 2, is_elided.then_some(None));
    let (indent, mut column) = (depth + 1, depth + 1);
    f.write_str("[")?;
    for (index, entry) in entries.into_iter().enumerate() {
        let width = entry.map_or(3, |entry| entry[0].len());
        if index > 0 && (!inner.is_empty() || column + 1 + width + indent > LINE_WIDTH) {
            write!(f, "{}{:indent$}", "\n".repeat(inner.len().max(1)), "")?;
            column = indent;
        } else if index > 0 {
            f.write_str(" ")?;
            column += 1;
        }
        column += width;
        match entry {
            Some(entry) => write_axes(f, entry, inner, indent)?,
            None => f.write_str("...")?,
        }
    }
    f.write_str("]")
}
