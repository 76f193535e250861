//! Common subexpression elimination and dead code elimination.

use std::collections::HashMap;
use std::hash::Hash;

use einsmith_ir::graph::{Node, NodeId, Op};
use smallvec::SmallVec;

/// For more items than this, a hash table is faster than comparing all pairs.
const MAX_LINEAR_SEARCH: usize = 16;

/// For each item, the index of the first one whose key is equal.
pub fn find_first_occurrences<T, K: Eq + Hash>(
    items: &[T],
    get_key: impl Fn(&T) -> K,
) -> SmallVec<usize, 8> {
    let keys = items.iter().map(&get_key).enumerate();
    if items.len() <= MAX_LINEAR_SEARCH {
        let find = |(index, key)| {
            items[..index].iter().position(|item| get_key(item) == key).unwrap_or(index)
        };
        return keys.map(find).collect();
    }
    let mut first_indices = HashMap::new();
    keys.map(|(index, key)| *first_indices.entry(key).or_insert(index)).collect()
}

/// Merges the nodes that compute equal values, and removes those on which `output` does not depend.
///
/// `first_equal_scalars[i]` is the first scalar that equals scalar `i`, if `i` is in range. Equal
/// scalars make their readers equal but stay separate nodes, so that a kernel's source does not
/// depend on their values.
pub(crate) fn simplify_nodes(
    mut nodes: Vec<Node>,
    output: NodeId,
    first_equal_scalars: &[usize],
) -> Vec<Node> {
    nodes.truncate(output + 1);
    let get_scalar_class = |index: usize| first_equal_scalars.get(index).copied().unwrap_or(index);
    // The first node of each node's equivalence class.
    let (mut classes, mut first_nodes) = (Vec::with_capacity(nodes.len()), HashMap::new());
    for id in 0..nodes.len() {
        let (mut key, mut imaginary_class) = (nodes[id].clone(), None);
        key.inputs.iter_mut().for_each(|input| *input = classes[*input]);
        match &mut key.op {
            Op::Scalar { index, is_complex } => {
                imaginary_class = is_complex.then(|| get_scalar_class(*index + 1));
                *index = get_scalar_class(*index);
            }
            Op::Product { scale: Some(index), .. } => *index = get_scalar_class(*index),
            _ => {}
        }
        classes.push(*first_nodes.entry((key, imaginary_class)).or_insert(id));
        let is_scalar = |input: NodeId| matches!(nodes[input].op, Op::Scalar { .. });
        let merge = |&input: &NodeId| if is_scalar(input) { input } else { classes[input] };
        nodes[id].inputs = nodes[id].inputs.iter().map(merge).collect();
    }

    let mut is_live = vec![false; nodes.len()];
    is_live[output] = true;
    for (id, node) in nodes.iter().enumerate().rev() {
        if is_live[id] {
            node.inputs.iter().for_each(|&input| is_live[input] = true);
        }
    }
    let (mut new_ids, mut live_nodes) = (Vec::with_capacity(nodes.len()), Vec::new());
    for (mut node, is_live) in nodes.into_iter().zip(is_live) {
        new_ids.push(live_nodes.len());
        if is_live {
            node.inputs.iter_mut().for_each(|input| *input = new_ids[*input]);
            live_nodes.push(node);
        }
    }
    live_nodes
}
