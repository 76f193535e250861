//! Collectives on the mock RCCL that never complete. `.ci/rocm` sets a short timeout.

use einsmith::{Group, Network, PlanOptions};

use crate::{device, query_mock};

#[test]
#[ignore = "needs the mock libraries"]
fn network_error_or_timeout_aborts_every_rank() {
    for (size, expected) in [(7, "ncclAllReduce failed: network error"), (9, "timed out after 5s")]
    {
        let group = Group::new(["gfx90a", "gfx1100"].map(|name| device(name).unwrap())).unwrap();
        assert_eq!(group.summed_by(), "RCCL");
        let network = Network::parse("ij,jk->ik", [[size; 2]; 2]).unwrap();
        let matrix = einsmith::cpu().full([size; 2], 1f32).unwrap();
        let plan = group.plan(&network, PlanOptions::default()).unwrap();
        // SAFETY: it returns an `int`.
        let get_abort_count = || unsafe { query_mock::<i32>("librccl.so.1", "mock_aborts") };
        let abort_count = get_abort_count();
        let error = plan.run([&matrix, &matrix]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!(get_abort_count(), abort_count + 2);
        assert!(plan.run([&matrix, &matrix]).unwrap_err().to_string().contains("was aborted"));
    }
}
