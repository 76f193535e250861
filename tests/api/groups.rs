//! Groups of devices. Threads simulate processes here, and `.ci/mpi` runs real ones.

use std::ops::ControlFlow;
use std::sync::{Arc, Barrier};

use einsmith::{C64, DType, Device, Element, Group, Network, PlanOptions, Result, bf16};
use einsmith_core::internal::DeviceInternals;
use einsmith_core::internal::{ProcessCommunicator, create_process_group};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::slices::{create_tetrahedron, generate_signs};
use crate::{assert_all, assert_rejected};

fn create_cpu() -> Device {
    Device::new(einsmith_cpu::Cpu::default())
}

fn check_against_one_device<T: Element>(group: &Group, network: &Network) -> Result<u64> {
    let (cpu, options) = (einsmith::cpu(), PlanOptions::default);
    let operands = generate_signs::<T>(&cpu, network, 5)?;
    let shared = group.plan::<T>(network, options())?;
    let result = shared.run(&operands)?;
    assert_eq!(result.device(), &group.devices()[0]);
    assert_eq!(result.to_ndarray()?, network.plan(&cpu, options())?.run(&operands)?.to_ndarray()?);
    Ok(shared.plan().slice_count())
}

#[test]
fn devices_partition_networks_and_products() -> Result<()> {
    let gpus = einsmith::detect_all()?;
    for group in [Group::new(gpus)?, Group::new([create_cpu(), create_cpu(), create_cpu()])?] {
        let product = Network::parse("ij,jk->ki", [[37, 41], [41, 43]])?;
        assert!(check_against_one_device::<C64>(&group, &product)? >= group.size() as u64);
        assert!(
            check_against_one_device::<i32>(&group, &create_tetrahedron(9))? >= group.size() as u64
        );
        check_against_one_device::<f32>(&group, &Network::parse("ij->j", [[3, 4]])?)?;
        check_against_one_device::<f32>(&group, &Network::parse("ij,jk", [[3, 0], [0, 2]])?)?;

        let dot =
            group.plan::<bf16>(&Network::parse("i,i", [[6144], [6144]])?, Default::default())?;
        let ones = einsmith::cpu().full([], bf16::ONE)?.broadcast([6144])?;
        assert_all(&dot.run([&ones, &ones])?, &[], bf16::from_f32(6144.0));
        assert_rejected(dot.run([&ones]), "takes 2 operands, not 1");
    }
    assert_rejected(Group::new([]), "at least one device");
    assert_rejected(Group::new([einsmith::cpu(), einsmith::cpu()]), "cpu is in the group twice");
    Ok(())
}

struct ThreadCommunicator {
    rank: usize,
    shared: Arc<(Barrier, Mutex<[Vec<u8>; 3]>)>,
}

impl ThreadCommunicator {
    fn exchange(&self, bytes: &[u8]) -> [Vec<u8>; 3] {
        let (barrier, buffers) = &*self.shared;
        buffers.lock()[self.rank] = bytes.into();
        barrier.wait();
        let all = buffers.lock().clone();
        barrier.wait();
        all
    }
}

impl ProcessCommunicator for ThreadCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn local_process_count(&self) -> usize {
        3
    }

    fn gather(&self, value: u64) -> Vec<u64> {
        self.exchange(&value.to_le_bytes()).map(|bytes| bytemuck::pod_read_unaligned(&bytes)).into()
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.exchange(bytes)[0]);
    }

    fn sum(&self, dtype: DType, elements: &mut [u8]) {
        assert_eq!((dtype, elements.len()), (DType::I64, 8));
        let values = self.gather(bytemuck::pod_read_unaligned(elements));
        elements.copy_from_slice(&values.into_iter().fold(0, u64::wrapping_add).to_le_bytes());
    }
}

/// The error of each of three processes, or `ok`.
fn run_processes(process: impl Fn(&Group) -> Result<()> + Sync) -> Vec<String> {
    let shared = Arc::new((Barrier::new(3), Mutex::default()));
    let run = |rank| {
        let group = create_process_group(
            ThreadCommunicator { rank, shared: shared.clone() },
            Ok(vec![create_cpu()]),
        );
        process(&group.unwrap()).map_or_else(|error| error.to_string(), |()| "ok".into())
    };
    std::thread::scope(|scope| {
        let threads = (0..3).map(|rank| scope.spawn(move || run(rank))).collect_vec();
        threads.into_iter().map(|thread| thread.join().unwrap_or("panic".into())).collect()
    })
}

#[test]
fn processes_succeed_together_or_fail_together() {
    let network = create_tetrahedron(9);
    let run = |group: &Group, operands: usize, observer: &dyn Fn() -> ControlFlow<()>| {
        let operands = &generate_signs::<i64>(&einsmith::cpu(), &network, 0)?[..operands];
        group.plan(&network, Default::default())?.run_observed(operands, |_| observer()).map(drop)
    };
    let proceed = || ControlFlow::Continue(());
    assert_eq!(
        run_processes(|group| check_against_one_device::<i64>(group, &network).map(drop)),
        ["ok"; 3]
    );

    let lacks_one = run_processes(|group| run(group, 6 - group.rank() % 2, &proceed));
    assert_eq!(
        lacks_one,
        ["rank 1 has failed", "the plan takes 6 operands, not 5", "rank 1 has failed"]
    );

    let leaves =
        run_processes(|group| if group.rank() == 0 { Ok(()) } else { run(group, 6, &proceed) });
    assert_eq!(leaves, ["ok", "rank 0 has left the group", "rank 0 has left the group"]);

    let panics = run_processes(|group| {
        run(group, 6, &|| if group.rank() == 2 { panic!() } else { proceed() })
    });
    assert_eq!(panics, ["rank 2 has left the group", "rank 2 has left the group", "panic"]);

    let stop = |group: &Group| if group.rank() == 1 { ControlFlow::Break(()) } else { proceed() };
    assert_eq!(run_processes(|group| run(group, 6, &|| stop(group))), ["the run was cancelled"; 3]);

    let different_values = run_processes(|group| {
        let mut operands = generate_signs::<i64>(&einsmith::cpu(), &network, 0)?;
        if group.rank() == 2 {
            operands[4] = (&operands[4] + 1).eval()?;
        }
        group.plan(&network, Default::default())?.run(&operands).map(drop)
    });
    assert_eq!(different_values, ["operand 4 has different values on rank 2 than on rank 0"; 3]);

    let differs = run_processes(|group| {
        group.plan::<i64>(&create_tetrahedron(2 + group.rank()), Default::default()).map(drop)
    });
    assert!(differs.iter().all(|error| error.contains("another network")), "{differs:?}");
}
