//! Edits a graph's edges for a faster launch. `dependencies[node]` lists earlier nodes, ascending.

/// A driver spreads a graph over a few hardware queues. On an H100, wider graphs ran no faster and
/// took several times as long to launch.
const LANES: usize = 8;

/// Adds edges so that at most [`LANES`] nodes are independent. `seconds` gives each node's time.
pub(crate) fn limit_width(dependencies: &mut [Vec<usize>], seconds: impl Iterator<Item = f64>) {
    let mut last_of_lane: [Option<usize>; LANES] = [None; LANES];
    let mut ends: Vec<f64> = Vec::with_capacity(dependencies.len());
    for (node, (edges, seconds)) in dependencies.iter_mut().zip(seconds).enumerate() {
        // A node follows its latest source if that ends a lane, and else takes the first free lane.
        let wait = |last: &Option<usize>| match *last {
            Some(last) if edges.contains(&last) => -ends[last],
            Some(last) => ends[last],
            None => 0.0,
        };
        let lane = last_of_lane.iter_mut().min_by(|a, b| wait(a).total_cmp(&wait(b)));
        if let Some(last) = lane.and_then(|lane| lane.replace(node))
            && let Err(index) = edges.binary_search(&last)
        {
            edges.insert(index, last);
        }
        ends.push(edges.iter().map(|&earlier| ends[earlier]).fold(0.0, f64::max) + seconds);
    }
}

/// Transitive reduction: removes each edge that a longer path implies.
pub(crate) fn remove_transitive_edges(dependencies: &mut [Vec<usize>]) {
    let words = dependencies.len().div_ceil(64);
    let mut ancestors: Vec<Vec<u64>> = Vec::with_capacity(dependencies.len());
    for edges in dependencies {
        let mut reachable = vec![0u64; words];
        edges.reverse();
        edges.retain(|&node| {
            let implied = reachable[node / 64] >> (node % 64) & 1 == 1;
            reachable[node / 64] |= 1 << (node % 64);
            reachable
                .iter_mut()
                .zip(&ancestors[node])
                .for_each(|(word, inherited)| *word |= inherited);
            !implied
        });
        edges.reverse();
        ancestors.push(reachable);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chains_keep_their_lanes_and_further_ones_queue_behind_them() {
        let chain = |start: usize| [vec![], vec![start]];
        let mut dependencies: Vec<_> = (0..LANES + 2).flat_map(|index| chain(2 * index)).collect();
        let mut expected = dependencies.clone();
        (expected[2 * LANES], expected[2 * LANES + 2]) = (vec![1], vec![3]);
        limit_width(&mut dependencies, std::iter::repeat(1.0));
        assert_eq!(dependencies, expected);
    }

    #[test]
    fn only_implied_edges_are_dropped() {
        let mut dependencies = [vec![], vec![0], vec![0], vec![0, 1, 2], vec![1], vec![0, 2, 3, 4]];
        remove_transitive_edges(&mut dependencies);
        assert_eq!(dependencies, [vec![], vec![0], vec![0], vec![1, 2], vec![1], vec![3, 4]]);
    }
}
