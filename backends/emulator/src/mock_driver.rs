//! A driver that only counts calls, for tests of the host logic.

use std::collections::HashMap;
use std::sync::Arc;

use einsmith_core::backend::solver::{Factorisation, Solver, Spectrum};
use einsmith_core::backend::{Address, DeviceInfo};
use einsmith_core::{Error, Result, Scalar};
use einsmith_gpu::{Blas, Driver, Gemm, Graph, Node, Solution};
use einsmith_kernels::{Geometry, Target};
use parking_lot::Mutex;

type Compiler = dyn Fn(&str) -> Result<Vec<u8>> + Send + Sync;

/// An H100 without storage, whose kernels are no-ops. Clones share their counts.
#[derive(Clone)]
pub struct MockDriver {
    info: DeviceInfo,
    target: Target,
    has_blas: bool,
    has_solver: bool,
    rejects_gemm: bool,
    graph_headroom_bytes: usize,
    blas_version: &'static str,
    capacity: usize,
    compiler: Arc<Compiler>,
    state: Arc<Mutex<State>>,
}

/// The calls that a [`MockDriver`] has received.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Allocations that succeeded.
    pub allocations: usize,
    /// The bytes that are allocated now.
    pub bytes: usize,
    /// Kernels that were compiled.
    pub compilations: usize,
    /// Launches outside graphs.
    pub launches: usize,
    /// Requests for the GEMM library, which would load it.
    pub library_requests: usize,
    /// Calls of the GEMM library.
    pub products: usize,
    /// For each graph that was made, the edges of each node.
    pub graphs: Vec<Vec<Vec<usize>>>,
    /// Launches of graphs.
    pub replays: usize,
    /// Changes to a node of a graph.
    pub updates: usize,
}

#[derive(Default)]
struct State {
    counts: Counts,
    sizes: HashMap<Address, usize>,
}

impl MockDriver {
    /// A driver with `capacity` bytes of memory.
    pub fn new(capacity: usize) -> Self {
        let info = DeviceInfo { name: "mock".into(), description: "no device at all".into() };
        let (target, compiler) = (Target::H100, Arc::new(|_: &str| Ok(Vec::new())));
        Self {
            info,
            target,
            has_blas: true,
            has_solver: false,
            rejects_gemm: false,
            graph_headroom_bytes: 0,
            blas_version: "1",
            capacity,
            compiler,
            state: Arc::default(),
        }
    }

    /// Replaces the H100 by `target`.
    pub fn with_target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Removes its GEMM library.
    pub fn without_blas(self) -> Self {
        Self { has_blas: false, ..self }
    }

    /// Gives it a library of factorisations. Its memory then reads as other than zero, since a
    /// matrix of zeros is left to the host.
    pub fn with_solver(self) -> Self {
        Self { has_solver: true, ..self }
    }

    /// Sets [`Driver::graph_headroom_bytes`].
    pub fn with_graph_headroom(self, graph_headroom_bytes: usize) -> Self {
        Self { graph_headroom_bytes, ..self }
    }

    /// Sets [`Driver::describe_blas`].
    pub fn with_blas_version(self, blas_version: &'static str) -> Self {
        Self { blas_version, ..self }
    }

    /// Makes its GEMM library report every call as unsupported.
    pub fn with_unsupported_gemm(self) -> Self {
        Self { rejects_gemm: true, ..self }
    }

    /// Passes each kernel's source to `compiler`.
    pub fn with_compiler(
        self,
        compiler: impl Fn(&str) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self { compiler: Arc::new(compiler), ..self }
    }

    /// The calls that it has received.
    pub fn counts(&self) -> Counts {
        self.state.lock().counts.clone()
    }

    /// A real library loads kernels lazily, and has no specific status for a full device.
    fn enter_library(&self) -> Result<()> {
        match self.free_bytes()? < 1 << 20 {
            true => Err(Error::Device("the library failed".into())),
            false => Ok(()),
        }
    }

    fn count(&self, counter: impl FnOnce(&mut Counts) -> &mut usize) -> Result<()> {
        *counter(&mut self.state.lock().counts) += 1;
        Ok(())
    }
}

impl Driver for MockDriver {
    type Function = ();

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let State { counts, sizes } = &mut *self.state.lock();
        if bytes > self.capacity - counts.bytes {
            return Err(Error::OutOfMemory { device: self.info.name.clone(), bytes });
        }
        counts.allocations += 1;
        counts.bytes += bytes;
        let address = counts.allocations << 36;
        sizes.insert(address, bytes);
        Ok(address)
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.capacity - self.state.lock().counts.bytes)
    }

    unsafe fn free(&self, address: Address) {
        let State { counts, sizes } = &mut *self.state.lock();
        counts.bytes -= sizes.remove(&address).expect("only allocations are freed, and once");
    }

    unsafe fn upload(&self, _: &[u8], _: Address) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _: Address, target: *mut [u8]) -> Result<()> {
        // SAFETY: the caller guarantees the validity of the target.
        unsafe {
            target.cast::<u8>().write_bytes(if self.has_solver { 0x3f } else { 0 }, target.len())
        };
        Ok(())
    }

    fn compiler(&self) -> &str {
        "mock"
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.count(|counts| &mut counts.compilations)?;
        (self.compiler)(source)
    }

    unsafe fn load(&self, _: &[u8], _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(&self, (): &(), _: Geometry, _: &[u8]) -> Result<()> {
        self.count(|counts| &mut counts.launches)
    }

    unsafe fn create_graph(&self, nodes: Vec<Node<()>>) -> Result<Box<dyn Graph<Self>>> {
        self.state
            .lock()
            .counts
            .graphs
            .push(nodes.into_iter().map(|node| node.dependencies).collect());
        Ok(Box::new(MockGraph))
    }

    fn graph_headroom_bytes(&self) -> usize {
        self.graph_headroom_bytes
    }

    fn describe_blas(&self) -> String {
        self.blas_version.into()
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn blas(&self) -> Option<&dyn Blas> {
        self.count(|counts| &mut counts.library_requests).ok()?;
        self.has_blas.then_some(self)
    }

    fn solver(&self) -> Option<&dyn Solver> {
        self.has_solver.then_some(self)
    }
}

struct MockGraph;

impl Graph<MockDriver> for MockGraph {
    unsafe fn update(&mut self, driver: &MockDriver, _: usize, _: &[u8]) -> Result<()> {
        driver.count(|counts| &mut counts.updates)
    }

    unsafe fn launch(&mut self, driver: &MockDriver) -> Result<()> {
        driver.count(|counts| &mut counts.replays)
    }
}

impl Blas for MockDriver {
    fn list_solutions(&self, _: &Gemm) -> Vec<Solution> {
        Vec::new()
    }

    unsafe fn gemm(
        &self,
        _: &Gemm,
        _: Option<Solution>,
        _: [Address; 3],
        _: Scalar,
        _: Scalar,
    ) -> Result<()> {
        self.enter_library()?;
        self.count(|counts| &mut counts.products)?;
        if self.rejects_gemm { Err(Error::Limit("the GEMM is unsupported".into())) } else { Ok(()) }
    }
}

impl Solver for MockDriver {
    fn workspace_bytes(&self, job: Factorisation) -> Option<usize> {
        (job.rows < 1 << 15).then_some(256)
    }

    unsafe fn factorise(
        &self,
        _: Factorisation,
        _: [Address; 3],
        _: Address,
    ) -> Result<Option<Spectrum>> {
        self.enter_library().map(|()| Some(Spectrum { values: Vec::new(), shift: 0.0 }))
    }
}
