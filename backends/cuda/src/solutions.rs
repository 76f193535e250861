//! The algorithms of cuBLASLt, which cuBLAS is built on: solutions for the tuner and for new
//! shapes.
//!
//! A solution is an index into the list that the library's heuristic gives for a product.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::hash::Hash;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cudarc::cublas::sys::{cublasHandle_t, cublasStatus_t};
use cudarc::cublaslt::sys::{
    cublasLtMatmulAlgo_t, cublasLtMatmulDescAttributes_t as MatmulAttribute,
    cublasLtMatmulHeuristicResult_t, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutAttribute, cublasLtReductionScheme_t,
};
use cudarc::driver::sys::CUstream;
use einsmith_core::backend::Address;
use einsmith_core::{Result, Scalar};
use einsmith_gpu::{Gemm, Solution, Transform};
use einsmith_ir::contraction::MAX_ALIGNMENT;

use crate::api::call;
use crate::blas_api::{Api, LtFunctions, Raw, Status, get_cuda_types, get_operation};

const MAX_SOLUTIONS: usize = 8;

/// What NVIDIA recommends for Hopper, which is enough for every earlier device.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Past this many, the descriptor cache is cleared.
const CACHE_CAPACITY: usize = 1024;

/// `CUBLASLT_NUMERICAL_IMPL_FLAGS_GAUSSIAN`: the 3M algorithm, which computes a complex product
/// from three real ones, and so loses a component that is much smaller than the modulus.
const GAUSSIAN: u64 = 1 << 32;

/// Every method needs the handle's context current, and exclusive use of the handle.
pub(crate) struct Solutions {
    functions: LtFunctions,
    handle: cublasHandle_t,
    /// By product, and by the alignment of its addresses.
    algorithms: HashMap<(Gemm, usize), Vec<cublasLtMatmulAlgo_t>>,
    products: HashMap<Gemm, MatmulDescriptors>,
    /// Allocated on first use.
    workspace: u64,
}

struct MatmulDescriptors {
    product: Descriptor,
    matrices: [Descriptor; 3],
}

/// A solution, and the product that it is listed for.
pub(crate) struct SelectedSolution(Gemm, Solution);

impl SelectedSolution {
    /// The tuner's `solution`; else the first one for a complex type; else, for a new shape, the
    /// first one of a shape that is rounded up.
    ///
    /// The library has a kernel for almost every size of aligned 16-bit product, and each takes it
    /// milliseconds to load.
    pub fn of(gemm: &Gemm, solution: Option<Solution>, [a, b, c]: [Address; 3]) -> Option<Self> {
        // cuBLASLt can exclude the 3M algorithm and still use tensor cores.
        if let Some(solution) = solution.or(gemm.dtype.is_complex().then_some(0)) {
            return Some(Self(*gemm, solution));
        }
        let strides = gemm
            .matrices
            .iter()
            .fold(0, |all, x| all | x.leading as usize | x.batch_stride as usize);
        let is_aligned = (a | b | c | strides.wrapping_mul(2)).is_multiple_of(MAX_ALIGNMENT);
        if !(gemm.is_new && gemm.dtype.bytes() == 2 && is_aligned) {
            return None;
        }
        let round = |size: i32| (size.clamp(1, 1 << 30) as u32).next_power_of_two() as i32;
        let [m, n, k] = [gemm.m, gemm.n, gemm.k].map(|size| round(size).max(8));
        let mut matrices = gemm.matrices;
        for (matrix, (rows, columns)) in matrices.iter_mut().zip([(m, k), (k, n), (m, n)]) {
            matrix.leading = if matrix.transform == Transform::None { rows } else { columns };
            matrix.batch_stride = matrix.batch_stride.min(1) * i64::from(rows) * i64::from(columns);
        }
        Some(Self(Gemm { m, n, k, batch: round(gemm.batch), matrices, ..*gemm }, 0))
    }
}

impl Solutions {
    pub fn new(functions: LtFunctions, handle: cublasHandle_t) -> Self {
        Self {
            functions,
            handle,
            algorithms: HashMap::new(),
            products: HashMap::new(),
            workspace: 0,
        }
    }

    pub fn list(&mut self, api: &Api, gemm: &Gemm) -> Result<Vec<Solution>> {
        Ok((0..self.list_algorithms(api, gemm, MAX_ALIGNMENT)?.len() as Solution).collect())
    }

    /// Queues the product, or returns false if the solution cannot take it now.
    ///
    /// # Safety
    /// As for [`Blas::gemm`](einsmith_gpu::Blas::gemm).
    pub unsafe fn run(
        &mut self,
        api: &Api,
        (gemm, SelectedSolution(listed, solution)): (&Gemm, SelectedSolution),
        [a, b, c]: [Address; 3],
        [alpha, beta]: [&Scalar; 2],
        stream: CUstream,
    ) -> Result<bool> {
        if self.workspace == 0 {
            let mut workspace = 0;
            // SAFETY: the context is current, and `release` frees the memory.
            if unsafe { call!(cuMemAlloc_v2(&mut workspace, WORKSPACE_BYTES)) }.is_err() {
                return Ok(false);
            }
            self.workspace = workspace;
        }
        let (matmul, handle, workspace) =
            (self.functions.cublasLtMatmul, self.handle, self.workspace);
        let alignment = 1 << (a | b | c | MAX_ALIGNMENT).trailing_zeros();
        let algorithms = self.list_algorithms(api, &listed, alignment)?;
        let Some(&algorithm) = algorithms.get(solution as usize) else { return Ok(false) };
        let check = self.functions.cublasLtMatmulAlgoCheck;
        let MatmulDescriptors { product, matrices } = self.product(api, gemm)?;
        let [left, right, output] = matrices.each_ref().map(|matrix| matrix.raw);
        if listed != *gemm {
            let mut result = MaybeUninit::<cublasLtMatmulHeuristicResult_t>::zeroed();
            // SAFETY: the descriptors are live, and the library writes one result, whose size is a
            // number.
            let is_supported = unsafe {
                check(
                    handle,
                    product.raw,
                    left,
                    right,
                    output,
                    output,
                    &algorithm,
                    result.as_mut_ptr(),
                ) == 0
                    && (*result.as_ptr()).workspaceSize <= WORKSPACE_BYTES
            };
            if !is_supported {
                return Ok(false);
            }
        }
        // SAFETY: the algorithm supports this product, alignment and workspace, and the caller
        // guarantees the validity of the addresses. The factors are read before the call returns.
        #[rustfmt::skip]
        let status = unsafe {
            matmul(
                handle, product.raw,
                alpha.0.as_ptr().cast(), a, left, b, right,
                beta.0.as_ptr().cast(), c, output, c, output,
                &algorithm, workspace, WORKSPACE_BYTES, stream,
            )
        };
        // A successful check does not guarantee that the algorithm runs.
        if status == cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as Status {
            return Ok(false);
        }
        api.check("cublasLtMatmul", status).map(|()| true)
    }

    /// Frees the workspace.
    ///
    /// # Safety
    /// The products that were queued have run, and no more follow.
    pub unsafe fn release(&mut self) -> Result<()> {
        // SAFETY: the workspace is exclusively owned, and idle.
        if self.workspace == 0 { Ok(()) } else { unsafe { call!(cuMemFree_v2(self.workspace)) } }
    }

    fn product(&mut self, api: &Api, gemm: &Gemm) -> Result<&MatmulDescriptors> {
        get_or_create(&mut self.products, *gemm, || describe(api, &self.functions, gemm))
    }

    fn list_algorithms(
        &mut self,
        api: &Api,
        gemm: &Gemm,
        alignment: usize,
    ) -> Result<&Vec<cublasLtMatmulAlgo_t>> {
        let Self { functions, handle, algorithms, .. } = self;
        get_or_create(algorithms, (*gemm, alignment), || {
            query_heuristic(api, functions, *handle, &describe(api, functions, gemm)?, alignment)
        })
    }
}

fn get_or_create<K: Eq + Hash, V>(
    cache: &mut HashMap<K, V>,
    key: K,
    create: impl FnOnce() -> Result<V>,
) -> Result<&V> {
    if cache.len() > CACHE_CAPACITY {
        cache.clear();
    }
    Ok(match cache.entry(key) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(create()?),
    })
}

fn describe(api: &Api, f: &LtFunctions, gemm: &Gemm) -> Result<MatmulDescriptors> {
    let ((element, compute), (scale, _)) = (
        get_cuda_types(gemm.dtype, gemm.allows_tf32)?,
        get_cuda_types(gemm.dtype.accumulator(), false)?,
    );
    // SAFETY: each descriptor gets the functions of its own kind, and each attribute has the type
    // that the header gives it.
    unsafe {
        let (set, destroy) = (f.cublasLtMatmulDescSetAttribute, f.cublasLtMatmulDescDestroy);
        let product = Descriptor::new(api, set, destroy, |created| {
            (f.cublasLtMatmulDescCreate)(created, compute, scale)
        })?;
        let transforms = [
            MatmulAttribute::CUBLASLT_MATMUL_DESC_TRANSA,
            MatmulAttribute::CUBLASLT_MATMUL_DESC_TRANSB,
        ];
        for (attribute, matrix) in transforms.into_iter().zip(gemm.matrices) {
            product.set(api, attribute as u32, get_operation(matrix.transform))?;
        }

        let shapes = [(gemm.m, gemm.k), (gemm.k, gemm.n), (gemm.m, gemm.n)];
        let [a, b, c] = [0, 1, 2].map(|index| -> Result<_> {
            let ((rows, columns), matrix) = (shapes[index], gemm.matrices[index]);
            let (rows, columns) =
                if matrix.transform == Transform::None { (rows, columns) } else { (columns, rows) };
            let create = |created| {
                (f.cublasLtMatrixLayoutCreate)(
                    created,
                    element,
                    rows as u64,
                    columns as u64,
                    matrix.leading.into(),
                )
            };
            let (set, destroy) =
                (f.cublasLtMatrixLayoutSetAttribute, f.cublasLtMatrixLayoutDestroy);
            let layout = Descriptor::new(api, set, destroy, create)?;
            layout.set(
                api,
                LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32,
                gemm.batch,
            )?;
            let stride = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
            layout.set(api, stride as u32, matrix.batch_stride)?;
            Ok(layout)
        });
        Ok(MatmulDescriptors { product, matrices: [a?, b?, c?] })
    }
}

/// The algorithms that the library offers for a product, best first.
fn query_heuristic(
    api: &Api,
    f: &LtFunctions,
    handle: cublasHandle_t,
    MatmulDescriptors { product, matrices }: &MatmulDescriptors,
    alignment: usize,
) -> Result<Vec<cublasLtMatmulAlgo_t>> {
    // SAFETY: as in `describe`, and the heuristic writes at most the number of results that is
    // asked for.
    unsafe {
        let (set, destroy) =
            (f.cublasLtMatmulPreferenceSetAttribute, f.cublasLtMatmulPreferenceDestroy);
        let preference = Descriptor::new(api, set, destroy, |created| {
            (f.cublasLtMatmulPreferenceCreate)(created)
        })?;
        preference.set(
            api,
            Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32,
            WORKSPACE_BYTES as u64,
        )?;
        // The other schemes keep partial sums in the output's type.
        let scheme = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set(
            api,
            Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32,
            scheme,
        )?;
        preference.set(api, Preference::CUBLASLT_MATMUL_PREF_IMPL_MASK as u32, !GAUSSIAN)?;
        for attribute in [
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            preference.set(api, attribute as u32, alignment as u32)?;
        }

        let mut results = [MaybeUninit::<cublasLtMatmulHeuristicResult_t>::zeroed(); MAX_SOLUTIONS];
        let ([a, b, c], mut count) = (matrices.each_ref().map(|matrix| matrix.raw), 0);
        #[rustfmt::skip]
        let status = (f.cublasLtMatmulAlgoGetHeuristic)(
            handle, product.raw, a, b, c, c, preference.raw,
            MAX_SOLUTIONS as c_int, results.as_mut_ptr().cast(), &mut count,
        );
        // It fails if it has nothing to offer.
        let found = results.iter().take(if status == 0 { count as usize } else { 0 });
        // A result's other fields are valid only if its own status is success.
        let results = found.map(MaybeUninit::as_ptr);
        let valid =
            results.filter(|&result| (&raw const (*result).state).cast::<Status>().read() == 0);
        Ok(valid.map(|result| (*result).algo).collect())
    }
}

type Set = unsafe extern "C" fn(Raw, u32, *const c_void, usize) -> Status;
type Destroy = unsafe extern "C" fn(Raw) -> Status;

/// One of the library's descriptors, which live on the host.
struct Descriptor {
    raw: Raw,
    set: Set,
    destroy: Destroy,
}

impl Descriptor {
    /// # Safety
    /// `set` and `destroy` are for the kind of descriptor that `create` makes.
    unsafe fn new(
        api: &Api,
        set: Set,
        destroy: Destroy,
        create: impl FnOnce(*mut Raw) -> Status,
    ) -> Result<Self> {
        let mut raw = null_mut();
        api.check("making a cuBLASLt descriptor", create(&mut raw))?;
        Ok(Self { raw, set, destroy })
    }

    /// # Safety
    /// `T` is the attribute's type.
    unsafe fn set<T>(&self, api: &Api, attribute: u32, value: T) -> Result<()> {
        // SAFETY: the library copies the value.
        let status =
            unsafe { (self.set)(self.raw, attribute, (&raw const value).cast(), size_of::<T>()) };
        api.check("setting a cuBLASLt attribute", status)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is exclusively owned, and queued work does not refer to it.
        unsafe { (self.destroy)(self.raw) };
    }
}
