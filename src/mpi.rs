//! A [`Group`] of the processes that `mpirun` has started.
//!
//! ```no_run
//! # use einsmith::{Network, PlanOptions};
//! let group = einsmith::mpi::world()?;
//! let network = Network::parse("ij,jk->ik", [[4096, 4096], [4096, 4096]])?;
//! let a = group.devices()[0].full([4096, 4096], 1.0f32)?;
//! let product = group.plan(&network, PlanOptions::default())?.run([&a, &a])?;
//! # Ok::<(), einsmith::Error>(())
//! ```

use ::mpi::collective::SystemOperation;
use ::mpi::environment::Universe;
use ::mpi::topology::SimpleCommunicator;
use ::mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use einsmith_core::internal::{ProcessCommunicator, create_process_group};
use einsmith_core::{DType, Device, Error, Group, Result};

/// MPI counts in 32 bits, and a sum needs a copy of what it sends.
const CHUNK_BYTES: usize = 1 << 26;

/// A group with one device for each process. Every process must call this.
///
/// The device is the one in `EINSMITH_DEVICE`. Else the processes of a machine take its GPUs in
/// round-robin, or the CPU if it has none.
pub fn world() -> Result<Group> {
    world_with(|local_rank| Ok(vec![crate::detect::detect_for_process(local_rank)?]))
}

/// A group of the devices that `select_devices` returns for a process's index among those of its machine.
///
/// This starts MPI unless the program has, and then dropping the group ends it permanently. Call it on
/// the main thread.
pub fn world_with(select_devices: impl FnOnce(usize) -> Result<Vec<Device>>) -> Result<Group> {
    if ::mpi::environment::is_finalized() {
        return Err(Error::Device("MPI has ended, and cannot be started again".into()));
    }
    let started = ::mpi::initialize_with_threading(::mpi::Threading::Funneled);
    // A duplicate communicator separates einsmith's messages from the application's.
    let all = SimpleCommunicator::world().duplicate();
    let machine = all.split_shared(all.rank());
    let (local_rank, local_process_count) = (machine.rank() as usize, machine.size() as usize);
    drop(machine);
    let _started = started.map(|(universe, _)| universe);
    create_process_group(World { all, local_process_count, _started }, select_devices(local_rank))
}

/// MPI's default handler ends the job if a call fails.
struct World {
    all: SimpleCommunicator,
    local_process_count: usize,
    /// Declared last, because dropping it ends MPI.
    _started: Option<Universe>,
}

impl World {
    fn sum_as<T: Equivalence + bytemuck::Pod>(&self, elements: &mut [u8]) {
        for chunk in elements.chunks_mut(CHUNK_BYTES) {
            let sums: &mut [T] = bytemuck::cast_slice_mut(chunk);
            self.all.all_reduce_into(&sums.to_vec()[..], sums, SystemOperation::sum());
        }
    }
}

impl ProcessCommunicator for World {
    fn rank(&self) -> usize {
        self.all.rank() as usize
    }

    fn local_process_count(&self) -> usize {
        self.local_process_count
    }

    fn gather(&self, value: u64) -> Vec<u64> {
        let mut values = vec![0; self.all.size() as usize];
        self.all.all_gather_into(&value, &mut values[..]);
        values
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        self.all.process_at_rank(0).broadcast_into(bytes);
    }

    fn sum(&self, dtype: DType, elements: &mut [u8]) {
        // Unsigned sums wrap, and have the same bits.
        match dtype {
            DType::F32 => self.sum_as::<f32>(elements),
            DType::F64 => self.sum_as::<f64>(elements),
            DType::I32 => self.sum_as::<u32>(elements),
            _ => self.sum_as::<u64>(elements),
        }
    }
}
