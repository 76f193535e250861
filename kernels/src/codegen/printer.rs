//! Prints a kernel as C++.

use std::fmt::{self, Write};

use itertools::Itertools;

use super::header::include_header;
use super::kernel::{Declaration, IntegerSource, Kernel, LayoutSource};
use super::types::get_type_name;
use crate::layout::{Layout, Mode};
use crate::target::Architecture;

impl Kernel {
    /// The text to compile.
    pub fn source(&self) -> String {
        let mut source = String::new();
        self.write(&mut source).expect("writing to a string cannot fail");
        source
    }

    fn write(&self, out: &mut String) -> fmt::Result {
        out.write_str(include_header!("prelude/common.cuh"))?;
        out.write_str(match self.architecture {
            Architecture::Cuda(_) => include_header!("prelude/cuda.cuh"),
            Architecture::Amd(_) => include_header!("prelude/hip.cuh"),
        })?;
        out.write_str(include_header!("arithmetic.cuh"))?;
        writeln!(
            out,
            "using Index = {};",
            if self.has_64_bit_offsets { "long long" } else { "int" }
        )?;
        writeln!(out, "struct alignas(16) Arguments {{")?;
        writeln!(out, "  Array<unsigned, 4> alpha, beta;\n  char* buffers[{}];", self.buffers)?;
        if self.dynamic_arguments > 0 {
            writeln!(out, "  Index dynamic_arguments[{}];", self.dynamic_arguments)?;
        }
        writeln!(out, "}};")?;
        out.write_str(include_header!("offsets.cuh"))?;
        if self.dynamic_arguments > 0 {
            out.write_str(include_header!("dynamic_layout.cuh"))?;
        }
        self.declarations.iter().try_for_each(|declaration| write_declaration(out, declaration))
    }
}

fn write_declaration(out: &mut String, declaration: &Declaration) -> fmt::Result {
    match declaration {
        Declaration::Header(header) => header.write(out),
        Declaration::Type(name, dtype) => {
            writeln!(out, "using {name} = {};", get_type_name(*dtype))
        }
        Declaration::Constant(name, value) => {
            writeln!(out, "static constexpr int {name} = {value};")
        }
        Declaration::IntegerSource(name, number) => {
            write!(out, "static DEVICE unsigned {name}(const Arguments& p) {{ return ")?;
            match number {
                IntegerSource::Constant(value) => writeln!(out, "{value}u; }}"),
                IntegerSource::Argument(argument) => {
                    writeln!(out, "p.dynamic_arguments[{argument}]; }}")
                }
            }
        }
        Declaration::Layout(name, layout_source) => {
            writeln!(
                out,
                "static DEVICE OperandOffsets {name}(const Arguments& p, unsigned index) {{"
            )?;
            match layout_source {
                LayoutSource::Constant(layout) => write_layout(out, layout)?,
                LayoutSource::Table(start) => {
                    writeln!(out, "  return load_offsets(p, {start}, index);")?
                }
                LayoutSource::List(descriptor) => {
                    writeln!(out, "  return load_list_entry(p, {descriptor}, index);")?
                }
                LayoutSource::Decoded(descriptor) => {
                    writeln!(out, "  return decode_layout(p, {descriptor}, index);")?
                }
            }
            writeln!(out, "}}")
        }
        Declaration::ScalarFunctionCode(code) => code.write(out),
        Declaration::Struct(name) => writeln!(out, "struct {name} {{"),
        Declaration::Specialization(name, number) => {
            writeln!(out, "template <int> struct {name};\ntemplate <> struct {name}<{number}> {{")
        }
        Declaration::End => writeln!(out, "}};"),
    }
}

/// Writes one sum per offset without zero terms, which compiles twice as fast as a call per mode.
fn write_layout(out: &mut String, layout: &Layout) -> fmt::Result {
    let (mut offsets, mut predicate) =
        ([(); 3].map(|()| String::from("0")), format!("{}u", layout.base_predicate));
    for (position, Mode { extent, stride, boundary_predicate }) in layout.modes.iter().enumerate() {
        match position + 1 == layout.modes.len() {
            true => writeln!(out, "  const unsigned d{position} = index;")?,
            false => writeln!(
                out,
                "  const unsigned d{position} = index % {extent}u; index /= {extent}u;"
            )?,
        }
        for (expression, stride) in
            offsets.iter_mut().zip(stride.offsets).filter(|term| term.1 != 0)
        {
            write!(expression, " + (Index)d{position} * {stride}")?;
        }
        if stride.predicate != 0 {
            write!(predicate, " + d{position} * {}u", stride.predicate)?;
        }
        if *boundary_predicate != 0 {
            write!(predicate, " + (d{position} == {}u ? {boundary_predicate}u : 0)", extent - 1)?;
        }
    }
    writeln!(out, "  return {{{{{}}}, {predicate}}};", offsets.iter().format(", "))
}
