//! The C++ headers that kernels are assembled from.

use std::fmt::{self, Write};

use itertools::Itertools;

/// The text of a file in `kernels/include`.
macro_rules! include_header {
    ($path:literal) => {
        include_str!(concat!("../../include/", $path))
    };
}
pub(super) use include_header;

/// C++ text that kernels share. Each variant is a file in `kernels/include`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Header {
    Bounds,
    Store,
    DirectMainloop,
    Direct,
    FusedScalarStage,
    FusedMmaStage,
    Fused,
    TileCopy,
    DynamicTileCopy,
    Transpose,
    ScalarAtom,
    WarpLayout,
    Float16Atom,
    Float64Atom,
    AmdAtom,
    AtomMainloop,
    Bf16x3,
    Bf16x3Mainloop { columns: usize },
    Bf16x3Pack,
    Tiled,
    ScalarFunctions,
    LoopNestOperands,
    LoopNestReduction,
    LoopNest,
    EpilogueStart,
    Epilogue,
    EntryPoint,
}

impl Header {
    pub(super) fn write(self, out: &mut String) -> fmt::Result {
        out.write_str(match self {
            Self::Bounds => include_header!("bounds.cuh"),
            Self::Store => include_header!("store.cuh"),
            Self::DirectMainloop => include_header!("mainloop/direct.cuh"),
            Self::Direct => include_header!("templates/direct.cuh"),
            Self::FusedScalarStage => include_header!("mainloop/fused_scalar_stage.cuh"),
            Self::FusedMmaStage => include_header!("mainloop/fused_mma_stage.cuh"),
            Self::Fused => include_header!("templates/fused.cuh"),
            Self::TileCopy => include_header!("atoms/tile_copy.cuh"),
            Self::DynamicTileCopy => include_header!("atoms/dynamic_tile_copy.cuh"),
            Self::Transpose => include_header!("templates/transpose.cuh"),
            Self::ScalarAtom => include_header!("atoms/scalar.cuh"),
            Self::WarpLayout => include_header!("atoms/warp_layout.cuh"),
            Self::Float16Atom => include_header!("atoms/mma_float16.cuh"),
            Self::Float64Atom => include_header!("atoms/mma_float64.cuh"),
            Self::AmdAtom => include_header!("atoms/mma_amd.cuh"),
            Self::AtomMainloop => include_header!("mainloop/atom.cuh"),
            Self::Bf16x3 => include_header!("atoms/bf16x3.cuh"),
            Self::Bf16x3Mainloop { columns } => return write_wgmma(out, columns),
            Self::Bf16x3Pack => include_header!("templates/bf16x3_pack.cuh"),
            Self::Tiled => include_header!("templates/tiled.cuh"),
            Self::ScalarFunctions => include_header!("scalar_functions.cuh"),
            Self::LoopNestOperands => include_header!("loop_nest/operands.cuh"),
            Self::LoopNestReduction => include_header!("loop_nest/reduction.cuh"),
            Self::EpilogueStart => "namespace epilogue {\n",
            Self::Epilogue => include_header!("loop_nest/epilogue.cuh"),
            Self::LoopNest => include_header!("templates/loop_nest.cuh"),
            Self::EntryPoint => include_header!("entry_point.cuh"),
        })
    }
}

/// Writes the wgmma wrapper for 64 rows and `columns` real columns, and the mainloop that uses it.
fn write_wgmma(out: &mut String, columns: usize) -> fmt::Result {
    let (instructions, mainloop) =
        (include_header!("atoms/wgmma.cuh"), include_header!("mainloop/bf16x3.cuh"));
    let accumulators = columns / 2;
    let format_registers = |range: std::ops::Range<usize>| range.map(|i| format!("%{i}")).join(",");
    let (c, a, b, adds) = (
        format_registers(0..accumulators),
        format_registers(accumulators..accumulators + 4),
        accumulators + 4,
        accumulators + 5,
    );
    let outputs = (0..accumulators).map(|i| format!(r#""+f"(c[{i}])"#)).join(", ");
    write!(
        out,
        r#"
#ifndef EINSMITH_EMULATED
{instructions}
DEVICE void wgmma_bf16(float (&c)[{accumulators}], const unsigned (&a)[4], const void* b, int pitch, int accumulate) {{
  asm volatile("{{ .reg .pred accumulate; setp.ne.b32 accumulate, %{adds}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {{{c}}}, {{{a}}}, %{b}, accumulate, 1, 1, 0; }}"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(make_matrix_descriptor(b, pitch)), "r"(accumulate));
}}
#endif
{mainloop}"#
    )
}
