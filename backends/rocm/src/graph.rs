//! HIP graphs of kernel nodes.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use einsmith_core::Result;
use einsmith_gpu::{Driver, Graph, Node};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::function::Function;
use crate::runtime::{Queue, hip};
use crate::sys::*;

/// From ROCm 6.2 on, each update takes device memory that only the graph's destruction returns. So
/// a graph is rebuilt after this many updates, and this many more for each of its nodes.
const MAX_UPDATES: usize = 2048;
const MAX_UPDATES_PER_NODE: usize = 16;

/// HIP allocates device memory for kernel arguments when it instantiates or updates a graph, and
/// writes through a null pointer if that fails. This covers the arguments of the largest graph.
pub(crate) const HEADROOM_BYTES: usize = 32 << 20;

/// HIP takes node IDs from a non-atomic global counter, and omits a node whose ID is a duplicate.
static CONSTRUCTION_LOCK: Mutex<()> = Mutex::new(());

pub(crate) struct HipGraph {
    /// Declared first, so that it has run before its kernels are unloaded.
    instance: Option<Instance>,
    /// With the arguments that they have now.
    nodes: Vec<Node<Function>>,
    updates: usize,
    queue: Arc<Queue>,
}

impl HipGraph {
    /// # Safety
    /// Each node is a launch of its kernel.
    pub unsafe fn new(queue: &Arc<Queue>, nodes: Vec<Node<Function>>) -> Result<Self> {
        // SAFETY: the caller guarantees the validity of the nodes.
        let instance = Some(unsafe { Instance::new(queue, &nodes)? });
        Ok(Self { instance, nodes, updates: 0, queue: queue.clone() })
    }

    /// The instance, which is rebuilt if it has been dropped, and the nodes.
    fn get_instance(&mut self) -> Result<(&Instance, &mut [Node<Function>])> {
        let instance = match self.instance.take() {
            Some(instance) => instance,
            // SAFETY: each node is still a launch of its kernel.
            None => unsafe { Instance::new(&self.queue, &self.nodes)? },
        };
        Ok((self.instance.insert(instance), &mut self.nodes))
    }
}

impl<D: Driver> Graph<D> for HipGraph {
    unsafe fn update(&mut self, _: &D, node: usize, arguments: &[u8]) -> Result<()> {
        if self.updates == MAX_UPDATES + MAX_UPDATES_PER_NODE * self.nodes.len() {
            // The old instance releases its memory before the new one allocates.
            self.instance = None;
            self.updates = 0;
        }
        self.updates += 1;
        let (Instance { executable, handles, queue, .. }, nodes) = self.get_instance()?;
        let (_device_guard, mut parameter) = (queue.enter()?, arguments.as_ptr() as *mut c_void);
        let launch = describe(&nodes[node], &mut parameter);
        // SAFETY: the node is of this graph, and the caller guarantees the validity of the
        // arguments.
        unsafe {
            hip!(queue.api, hipGraphExecKernelNodeSetParams(*executable, handles[node], &launch))?
        };
        arguments.clone_into(&mut nodes[node].arguments);
        Ok(())
    }

    unsafe fn launch(&mut self, _: &D) -> Result<()> {
        let (Instance { executable, queue, .. }, _) = self.get_instance()?;
        let _device_guard = queue.enter()?;
        // SAFETY: the caller guarantees the validity of the addresses.
        unsafe { hip!(queue.api, hipGraphLaunch(*executable, queue.stream)) }
    }
}

/// HIP's description of a launch of `node` on `parameter`, which it copies.
fn describe(node: &Node<Function>, parameter: &mut *mut c_void) -> hipKernelNodeParams {
    let [x, y] = node.geometry.grid;
    hipKernelNodeParams {
        blockDim: dim3 { x: node.geometry.threads, y: 1, z: 1 },
        extra: null_mut(),
        func: node.function.function,
        gridDim: dim3 { x, y, z: 1 },
        kernelParams: parameter,
        sharedMemBytes: node.geometry.shared_bytes,
    }
}

/// The HIP objects of a graph.
struct Instance {
    /// It is kept because an update names one of its nodes.
    graph: hipGraph_t,
    handles: Vec<hipGraphNode_t>,
    executable: hipGraphExec_t,
    queue: Arc<Queue>,
}

impl Instance {
    /// # Safety
    /// Each node is a launch of its kernel.
    unsafe fn new(queue: &Arc<Queue>, nodes: &[Node<Function>]) -> Result<Self> {
        let (_device_guard, api) = (queue.enter()?, queue.api);
        let _construction = CONSTRUCTION_LOCK.lock();
        let (mut graph, executable) = Default::default();
        // SAFETY: the caller guarantees the validity of the nodes, and each edge joins two nodes of
        // this graph. `Drop` destroys what has been made.
        unsafe {
            hip!(api, hipGraphCreate(&mut graph, 0))?;
            let mut this = Self { graph, handles: Vec::new(), executable, queue: queue.clone() };
            for node in nodes {
                let dependencies =
                    node.dependencies.iter().map(|&index| this.handles[index]).collect_vec();
                let edges = if dependencies.is_empty() { null() } else { dependencies.as_ptr() };
                let mut parameter = node.arguments.as_ptr() as *mut c_void;
                let (launch, mut handle) = (describe(node, &mut parameter), Default::default());
                hip!(
                    api,
                    hipGraphAddKernelNode(&mut handle, graph, edges, dependencies.len(), &launch)
                )?;
                this.handles.push(handle);
            }
            let no_log = (null_mut(), null_mut());
            hip!(api, hipGraphInstantiate(&mut this.executable, graph, no_log.0, no_log.1, 0))?;
            Ok(this)
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: the handles are exclusively owned, and the graph's launches have run.
        self.queue.release(|| unsafe {
            if self.executable != hipGraphExec_t::default() {
                hip!(self.queue.api, hipGraphExecDestroy(self.executable))?;
            }
            hip!(self.queue.api, hipGraphDestroy(self.graph))
        });
    }
}
