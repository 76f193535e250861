//! The contractions on which every schedule is forced.
//!
//! Together they span several tiles of up to 128 × 128 × 64, with partial tiles. Their extents are
//! multiples of 8, which allow vector loads, or odd, which do not.

use fastrand::Rng;

use crate::layout::LayoutKind::{self, Dense, Offset, Padded, Reversed, Stepped};

/// Extents of at least this value vary with the seed.
pub const LONG_EXTENT: usize = 64;

/// A contraction, and the layouts of its tensors.
#[derive(Clone, Copy)]
pub struct Template<'a> {
    pub name: &'a str,
    pub expr: &'a str,
    /// The extent of each label, in the order in which they first appear.
    pub extents: &'a [usize],
    pub operands: LayoutKind,
    pub destination: LayoutKind,
    /// Which operands are conjugated, if they are complex.
    pub conjugated: &'a [usize],
    pub has_alpha: bool,
    pub has_beta: bool,
}

const fn case(
    name: &'static str,
    expr: &'static str,
    extents: &'static [usize],
) -> Template<'static> {
    let (operands, destination, has_alpha, has_beta) = (Dense, Dense, false, false);
    Template { name, expr, extents, operands, destination, conjugated: &[], has_alpha, has_beta }
}

impl<'a> Template<'a> {
    const fn views(self, operands: LayoutKind, destination: LayoutKind) -> Self {
        Self { operands, destination, ..self }
    }

    const fn conj(self, conjugated: &'a [usize]) -> Self {
        Self { conjugated, ..self }
    }

    const fn alpha(self) -> Self {
        Self { has_alpha: true, ..self }
    }

    const fn beta(self) -> Self {
        Self { has_beta: true, ..self }
    }

    /// The shape of each operand. A long extent may grow by 16, which keeps it odd or aligned.
    pub fn generate_shapes(&self, rng: &mut Rng) -> Vec<Vec<usize>> {
        let mut extents = self.extents.iter().map(|&extent| match extent >= LONG_EXTENT {
            true => extent + 16 * rng.usize(..2),
            false => extent,
        });
        let mut label_extents = [None; 128];
        let mut extent_of = |label: u8| {
            *label_extents[usize::from(label)]
                .get_or_insert_with(|| extents.next().expect("an extent each"))
        };
        let terms = self.expr.split("->").take(1).flat_map(|inputs| inputs.split(','));
        terms.map(|term| term.bytes().map(&mut extent_of).collect()).collect()
    }
}

/// The notation and the operand shapes of each contraction. Together they cover every kernel
/// family.
pub fn contractions() -> impl DoubleEndedIterator<Item = (&'static str, Vec<Vec<usize>>)> {
    TEMPLATES
        .iter()
        .map(|template| (template.expr, template.generate_shapes(&mut Rng::with_seed(0))))
}

pub const TEMPLATES: [Template<'static>; 32] = [
    case("gemm_nn", "mk,kn->mn", &[264, 136, 136]),
    case("gemm_nt", "mk,nk->mn", &[136, 200, 136]).views(Padded, Padded).conj(&[1]).alpha().beta(),
    case("gemm_tn_odd", "km,kn->mn", &[131, 133, 259]).views(Offset, Offset).conj(&[0]).beta(),
    case("gemm_unaligned", "km,nk->mn", &[72, 136, 136]).views(Offset, Stepped).alpha(),
    case("labels", "akbl,kcld->cadb", &[17, 9, 8, 16, 7, 24]),
    case("labels_odd", "kalbe,dlck->bcaed", &[9, 7, 15, 5, 5, 13, 11])
        .views(Reversed, Reversed)
        .conj(&[0, 1])
        .beta(),
    case("batched", "bmk,bkn->bmn", &[3, 136, 72, 72]).alpha(),
    case("batched_heads", "bqhd,bkhd->bhqk", &[2, 72, 3, 40, 136]),
    case("batch_innermost", "ikc,jkc->ijc", &[37, 41, 24, 35]).beta(),
    case("skinny", "mk,kn->mn", &[1032, 72, 8]),
    case("skinny_odd", "akm,nk->anm", &[5, 5, 413, 3]).conj(&[1]).alpha().beta(),
    case("matrix_vector", "mk,k->m", &[261, 1031]).views(Dense, Stepped).beta(),
    case("dot", "k,k->", &[100_003]).views(Offset, Offset).conj(&[0]).alpha(),
    case("batched_dot", "bij,bji->b", &[67, 24, 40]),
    case("outer", "ab,cd->acbd", &[17, 8, 7, 24]),
    case("tiny_batches", "bij,bjk->bik", &[1031, 3, 5, 3]),
    case("long_k", "km,kn->mn", &[8200, 24, 16]),
    case("long_k_odd", "kml,lnk->nm", &[131, 5, 157, 7]).views(Dense, Stepped).alpha().beta(),
    case("transpose", "abc->cba", &[136, 3, 200]),
    case("permute_odd", "abcd->dbac", &[37, 5, 7, 67])
        .views(Offset, Offset)
        .conj(&[0])
        .alpha()
        .beta(),
    case("permute_rows", "abc->bac", &[35, 19, 72]).views(Padded, Dense),
    case("row_sums", "ab->a", &[37, 4104]),
    case("column_sums", "abcd->db", &[67, 3, 9, 133]).conj(&[0]).alpha().beta(),
    // Each sum of the first step is below 256, so the intermediate is exact in bf16.
    case("chain", "ab,bc,cd->da", &[136, 24, 40, 133]).beta(),
    // These can be fused. Their intermediates stay below 256 too.
    case("sandwich", "nij,njk,nlk->nil", &[1031, 3, 3, 3, 3]).conj(&[2]),
    case("quadratic_form", "ni,ij,nj->n", &[523, 24, 16]).views(Offset, Stepped).alpha().beta(),
    case("gates", "xaybzc,Aa,Bb,Cc->xAyBzC", &[7, 2, 5, 4, 40, 2, 2, 4, 2]).conj(&[0, 2]),
    case("blend", "vj,bjxy,bvy->bvx", &[203, 24, 9, 3, 4]).views(Reversed, Reversed).alpha(),
    case("energy", "nij,njk,nkl->li", &[5003, 3, 2, 4, 2]).views(Dense, Stepped).alpha().beta(),
    case("khatri_rao", "ijk,ir,kr->jr", &[131, 19, 67, 5]).conj(&[1]),
    case("two_sided", "eij,ai,bj->eab", &[11, 13, 21, 19, 30]).conj(&[1]).alpha(),
    case("tiny_ring", "abs,bc,cd,da->", &[5, 3, 2, 2, 7]).views(Padded, Offset).beta(),
];
