//! CUDA graphs of kernel nodes. cudarc's safe graph cannot be updated, so this uses its raw calls.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExec, CUgraphNode, CUresult};
use einsmith_core::Result;
use einsmith_gpu::{Driver, Graph, Node};

use crate::api::{self, call};
use crate::context::Context;
use crate::function::Function;

/// A `CUgraphEdgeData`, which cudarc lacks in its bindings for CUDA before 12.3.
#[repr(C)]
struct Edge {
    from_port: u8,
    to_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

/// The later kernel may start once the earlier one allows it, and waits for its results itself.
const PROGRAMMATIC: Edge = Edge { from_port: 1, to_port: 0, kind: 1, reserved: [0; 5] };

einsmith_gpu::functions! {
    /// Since CUDA 12.3. An older driver gets untyped edges.
    struct TypedEdges {
        fn cuGraphAddDependencies_v2(
            graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, edges: *const Edge, count: usize,
        ) -> CUresult;
    }
}

pub(crate) struct CudaGraph {
    /// It is kept because an update names one of its nodes.
    graph: CUgraph,
    executable: CUgraphExec,
    nodes: Vec<(CUgraphNode, Node<Function>)>,
    context: Arc<Context>,
}

// SAFETY: a graph may be used on any thread, by one at a time, which `&mut self` ensures.
unsafe impl Send for CudaGraph {}

impl CudaGraph {
    /// With `overlap`, a node may start while those that it waits for end.
    ///
    /// # Safety
    /// Each node is a launch of its kernel.
    pub unsafe fn new(
        context: &Arc<Context>,
        nodes: Vec<Node<Function>>,
        overlap: bool,
    ) -> Result<Self> {
        let typed = TypedEdges::bind(&api::load()?.library).ok().filter(|_| overlap);
        let (graph, executable) = (null_mut(), null_mut());
        let mut this = Self { graph, executable, nodes: Vec::new(), context: context.clone() };
        // SAFETY: the context is current, the caller guarantees the validity of the nodes, and each
        // edge joins two nodes of this graph. `Drop` destroys what has been made.
        context.enter(|| unsafe {
            call!(cuGraphCreate(&mut this.graph, 0))?;
            for node in nodes {
                let dependencies: Vec<_> =
                    node.dependencies.iter().map(|&index| this.nodes[index].0).collect();
                let untyped = if typed.is_some() { &[] } else { &dependencies[..] };
                let edges = untyped.first().map_or(std::ptr::null(), |_| untyped.as_ptr());
                let mut handle = null_mut();
                with_parameters(&node, &node.arguments, |launch| {
                    call!(cuGraphAddKernelNode_v2(
                        &mut handle,
                        this.graph,
                        edges,
                        untyped.len(),
                        launch
                    ))
                })?;
                for (typed, earlier) in
                    typed.iter().flat_map(|t| dependencies.iter().map(move |e| (t, e)))
                {
                    let add = typed.cuGraphAddDependencies_v2;
                    let status = add(this.graph, earlier, &handle, &PROGRAMMATIC, 1);
                    api::check("cuGraphAddDependencies_v2", status)?;
                }
                this.nodes.push((handle, node));
            }
            call!(cuGraphInstantiateWithFlags(&mut this.executable, this.graph, 0))
        })?;
        Ok(this)
    }
}

/// Calls `callback` with the driver's description of `node`, on these `arguments`, which it copies.
fn with_parameters(
    node: &Node<Function>,
    arguments: &[u8],
    callback: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> Result<()>,
) -> Result<()> {
    let mut parameter = arguments.as_ptr().cast_mut().cast::<c_void>();
    callback(&CUDA_KERNEL_NODE_PARAMS {
        func: node.function.function,
        gridDimX: node.geometry.grid[0],
        gridDimY: node.geometry.grid[1],
        gridDimZ: 1,
        blockDimX: node.geometry.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: node.geometry.shared_bytes,
        kernelParams: &mut parameter,
        extra: null_mut(),
        kern: null_mut(),
        ctx: null_mut(),
    })
}

impl<D: Driver> Graph<D> for CudaGraph {
    unsafe fn update(&mut self, _: &D, node: usize, arguments: &[u8]) -> Result<()> {
        let (handle, node) = &self.nodes[node];
        // SAFETY: the node is of this graph, and the caller guarantees the validity of the
        // arguments.
        let update = |launch: &_| unsafe {
            call!(cuGraphExecKernelNodeSetParams_v2(self.executable, *handle, launch))
        };
        self.context.enter(|| with_parameters(node, arguments, update))
    }

    unsafe fn launch(&mut self, _: &D) -> Result<()> {
        // SAFETY: the caller guarantees the validity of the addresses.
        self.context.enter(|| unsafe { call!(cuGraphLaunch(self.executable, self.context.stream)) })
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the handles are exclusively owned, and the graph's launches have run.
        self.context.release(|| unsafe {
            if !self.executable.is_null() {
                call!(cuGraphExecDestroy(self.executable))?;
            }
            call!(cuGraphDestroy(self.graph))
        });
    }
}
