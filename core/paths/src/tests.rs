use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::*;

/// Some labels join many tensors, some are in the output, and some tensors have none.
pub(crate) fn generate_graph(seed: u64, inputs: usize, labels: usize) -> Hypergraph {
    let mut rng = fastrand::Rng::with_seed(seed);
    let inputs =
        (0..inputs).map(|_| (0..rng.usize(..6)).map(|_| rng.usize(..labels)).collect_vec());
    let inputs = inputs.collect_vec();
    let output = inputs.iter().flatten().copied().unique().filter(|_| rng.u8(..4) == 0);
    let output = output.take(3).collect_vec();
    Hypergraph::new(&inputs, &output, &(0..labels).map(|_| rng.usize(1..9)).collect_vec())
}

/// A closed square lattice.
fn create_lattice(extent: usize, bond: usize) -> Hypergraph {
    let mut inputs = vec![Vec::new(); extent * extent];
    let across = (0..extent * extent).filter(|site| site % extent > 0).map(|site| [site - 1, site]);
    let down = (extent..extent * extent).map(|site| [site - extent, site]);
    for (label, sites) in across.chain(down).enumerate() {
        sites.into_iter().for_each(|site| inputs[site].push(label));
    }
    Hypergraph::new(&inputs, &[], &vec![bond; 2 * extent * extent])
}

fn create_unsliced_path(merges: Vec<Merge>) -> SlicedPath {
    SlicedPath { merges, slices: Vec::new() }
}

#[test]
fn annealing_reaches_the_optimum_of_small_networks() {
    for seed in 0..10 {
        let graph = generate_graph(seed, 11, 14);
        let budget = Budget::Until(Instant::now() + Duration::from_secs(3600));
        let candidate = improve(
            &graph,
            create_unsliced_path(greedy::search(&graph, None)),
            &Limits::NONE,
            budget,
        );
        let best = create_unsliced_path(optimal(&graph, 0.0).unwrap());
        assert_eq!(candidate.cost(&graph).multiply_adds, best.cost(&graph).multiply_adds, "{seed}");
    }
}

#[test]
fn the_default_search_beats_greedy_and_repeats_on_any_number_of_threads() {
    let graph = create_lattice(7, 6);
    let paths = [1, 3].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| find(&graph, Budget::Proportional))
    });
    assert_eq!(paths[0], paths[1]);
    let greedy = create_unsliced_path(greedy::search(&graph, None)).cost(&graph);
    assert!(paths[0].cost(&graph).multiply_adds < greedy.multiply_adds);
}

#[test]
fn a_search_with_no_time_still_meets_the_limits() {
    let (graph, budget) = (create_lattice(8, 2), Budget::Until(Instant::now()));
    let limits = Limits { peak: 200.0, ..Limits::NONE };
    let cost = improve(&graph, find(&graph, budget), &limits, budget).cost(&graph);
    assert!(limits.are_met(&cost), "{cost:?}");
}

#[test]
fn a_new_search_slices_more_cheaply_than_keeping_the_path() {
    let graph = create_lattice(7, 4);
    let start = find(&graph, Budget::Proportional);
    let limits = Limits { peak: start.cost(&graph).peak / 50.0, ..Limits::NONE };
    let fixed = add_slices(&graph, start.clone(), &limits);
    assert_eq!(fixed.merges, start.merges);
    let searched = improve(&graph, start, &limits, Budget::Proportional);
    let [fixed, searched] = [fixed, searched].map(|path| path.cost(&graph));
    assert!(limits.are_met(&fixed) && limits.are_met(&searched));
    assert!(searched.multiply_adds < fixed.multiply_adds, "{searched:?} {fixed:?}");
}

#[test]
fn slice_invariant_ops_are_counted_once() {
    // (A B) C, sliced along the label that only C and the output contain.
    let graph = Hypergraph::new(&[vec![0, 1], vec![1, 2], vec![2, 3]], &[0, 3], &[2, 3, 5, 7]);
    let path = SlicedPath {
        merges: vec![(0, 1), (2, 3)],
        slices: vec![SlicedLabel { label: 3, block: 2 }],
    };
    let cost = path.cost(&graph);
    assert_eq!((cost.slice_count, cost.multiply_adds, cost.peak), (4.0, 30.0 + 70.0, 10.0));
}

#[test]
fn a_product_of_prime_extents_is_partitioned_evenly() {
    let graph = Hypergraph::new(&[vec![0, 1], vec![1, 2]], &[0, 2], &[10_007, 10_009, 10_037]);
    for workers in [2, 3, 8] {
        let limits = Limits { workers, ..Limits::NONE };
        let cost = add_slices(&graph, create_unsliced_path(vec![(0, 1)]), &limits).cost(&graph);
        assert!(limits.are_met(&cost) && cost.slice_count <= 16.0 * workers as f64, "{cost:?}");
    }
}
