//! NumPy's einsum strings.

use std::collections::BTreeMap;
use std::fmt;

use einsmith_ir::fused_op::Label;
use einsmith_ir::layout::{MAX_RANK, element_count};
use einsmith_ir::network::{Network, check_operand_count};
use einsmith_ir::{Result, fail};

/// What the notation calls an axis.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    /// An axis under the ellipsis, counted from its end, since broadcasting aligns on the right.
    Ellipsis(usize),
    Letter(char),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ellipsis(from_end) => write!(f, "axis -{} of the ellipsis", from_end + 1),
            Self::Letter(letter) => write!(f, "label {}", letter.escape_debug()),
        }
    }
}

/// Past the 52 ASCII letters, opt_einsum and cotengra use every code point from U+00C0 on.
fn is_label(character: char) -> bool {
    character.is_alphabetic() || character >= '\u{c0}'
}

/// The text for one operand, or for the output.
struct Term {
    letters: Vec<char>,
    /// How many letters come before the ellipsis, if there is one.
    ellipsis: Option<usize>,
}

impl Term {
    fn parse(text: &str, location: fmt::Arguments<'_>) -> Result<Self> {
        let mut term = Self { letters: Vec::new(), ellipsis: None };
        let mut rest = text.chars();
        while let Some(next) = rest.next() {
            match next {
                ' ' => {}
                _ if is_label(next) && term.letters.len() < MAX_RANK => term.letters.push(next),
                _ if is_label(next) => fail!(Limit, "{location} has more than {MAX_RANK} labels"),
                '.' if (rest.next(), rest.next()) != (Some('.'), Some('.')) => {
                    fail!(Notation, "{location} has dots that do not form an ellipsis (...)")
                }
                '.' if term.ellipsis.is_some() => fail!(Notation, "{location} has two ellipses"),
                '.' => term.ellipsis = Some(term.letters.len()),
                '-' | '>' => fail!(Notation, "{location} has a malformed or repeated arrow (->)"),
                _ => fail!(
                    Notation,
                    "{next:?} in {location} is not a label: use letters, or any character from U+00C0"
                ),
            }
        }
        Ok(term)
    }

    /// The name of each axis, when the ellipsis stands for `hidden` of them.
    fn names(&self, hidden: usize) -> Vec<Name> {
        let mut names: Vec<_> = self.letters.iter().copied().map(Name::Letter).collect();
        if let Some(at) = self.ellipsis {
            names.splice(at..at, (0..hidden).rev().map(Name::Ellipsis));
        }
        names
    }
}

/// What is known of a name, over all operands.
struct Usage {
    name: Name,
    extent: usize,
    /// The operand that gave the extent.
    operand: usize,
    count: usize,
}

/// The network of NumPy's `matmul` on operands of these shapes.
pub fn parse_matmul(left: &[usize], right: &[usize]) -> Result<Network> {
    let (notation, inner) = match (left, right) {
        ([], _) | (_, []) => {
            fail!(Shape, "matmul of {left:?} and {right:?}: an operand has no axes")
        }
        ([_], [k]) => ("k,k->", k),
        ([_], [.., k, _]) => ("k,...kn->...n", k),
        (_, [k]) => ("...mk,k->...m", k),
        (_, [.., k, _]) => ("...mk,...kn->...mn", k),
    };
    // Einsum would broadcast an inner extent of 1; matmul does not.
    if left.last() != Some(inner) {
        fail!(Shape, "matmul of {left:?} and {right:?}: the inner extents differ");
    }
    parse_einsum(notation, &[left, right])
}

/// The network that `notation` describes for operands of these shapes.
///
/// Labels are numbered as they first appear. An axis of extent 1 that is broadcast gets its own.
pub fn parse_einsum(notation: &str, shapes: &[&[usize]]) -> Result<Network> {
    check_operand_count(shapes.len())?;
    let (left, right) = notation.split_once("->").map_or((notation, None), |(l, r)| (l, Some(r)));
    let terms = left.split(',').count();
    if terms != shapes.len() {
        fail!(Notation, "the notation has {terms} terms, but there are {} operands", shapes.len());
    }
    let operands = left.split(',').zip(shapes).enumerate();
    let operands = operands.map(|(operand, (text, shape))| name_axes(operand, text, shape));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let (usages, labels) = resolve_extents(&operands, shapes)?;
    let output = match right {
        Some(text) => explicit_output(text, &usages)?,
        None => implicit_output(&usages),
    };

    let mut sizes: Vec<_> = usages.iter().map(|usage| usage.extent).collect();
    let mut label_of = |name: Name, extent: usize| {
        let shared = Some(labels[&name]).filter(|&label| usages[label].extent == extent);
        shared.unwrap_or_else(|| {
            sizes.push(extent);
            sizes.len() - 1
        })
    };
    let inputs = operands.iter().zip(shapes).map(|(names, shape)| {
        names.iter().zip(*shape).map(|(&name, &extent)| label_of(name, extent)).collect()
    });
    let network = Network { inputs: inputs.collect(), output, sizes };
    element_count(&network.get_shape::<Vec<_>>(&network.output))?;
    Ok(network)
}

fn name_axes(operand: usize, text: &str, shape: &[usize]) -> Result<Vec<Name>> {
    element_count(shape)?;
    let term = Term::parse(text, format_args!("the term of operand {operand}"))?;
    let labels = term.letters.len();
    let names = term.names(shape.len().saturating_sub(labels));
    if names.len() != shape.len() {
        let rank = shape.len();
        fail!(
            Shape,
            "operand {operand} {shape:?} has {rank} axes, but its term has {labels} labels"
        );
    }
    for (axis, name) in names.iter().enumerate() {
        if let Some(twin) = (0..axis).find(|&i| names[i] == *name && shape[i] != shape[axis]) {
            let (first, second) = (shape[twin], shape[axis]);
            fail!(Shape, "{name} is both {first} and {second} in operand {operand} {shape:?}");
        }
    }
    Ok(names)
}

/// Finds the extent and the label of each name. Between operands, an extent of 1 is broadcast.
fn resolve_extents(
    operands: &[Vec<Name>],
    shapes: &[&[usize]],
) -> Result<(Vec<Usage>, BTreeMap<Name, Label>)> {
    let (mut usages, mut labels) = (Vec::<Usage>::new(), BTreeMap::new());
    for (operand, (names, shape)) in operands.iter().zip(shapes).enumerate() {
        for (&name, &extent) in names.iter().zip(*shape) {
            let label = *labels.entry(name).or_insert(usages.len());
            let Some(usage) = usages.get_mut(label) else {
                usages.push(Usage { name, extent, operand, count: 1 });
                continue;
            };
            usage.count += 1;
            if usage.extent == 1 {
                (usage.extent, usage.operand) = (extent, operand);
            } else if extent != 1 && extent != usage.extent {
                fail!(
                    Shape,
                    "{name} is {} in operand {} {:?} but {extent} in operand {operand} {shape:?}",
                    usage.extent,
                    usage.operand,
                    shapes[usage.operand],
                );
            }
        }
    }
    Ok((usages, labels))
}

fn ellipsis_rank(usages: &[Usage]) -> usize {
    usages.iter().filter(|usage| matches!(usage.name, Name::Ellipsis(_))).count()
}

fn explicit_output(text: &str, usages: &[Usage]) -> Result<Vec<Label>> {
    let term = Term::parse(text, format_args!("the output"))?;
    let hidden = ellipsis_rank(usages);
    if hidden > 0 && term.ellipsis.is_none() {
        fail!(Notation, "the operands' ellipsis covers {hidden} axes, but the output has none");
    }
    let mut output = Vec::new();
    for name in term.names(hidden) {
        match usages.iter().position(|usage| usage.name == name) {
            None => fail!(Notation, "output {name} is in no operand"),
            Some(label) if output.contains(&label) => fail!(Notation, "output {name} is repeated"),
            Some(label) => output.push(label),
        }
    }
    Ok(output)
}

/// The ellipsis, then the letters that appear once, by code point.
fn implicit_output(usages: &[Usage]) -> Vec<Label> {
    let hidden = ellipsis_rank(usages);
    let is_in_output = |usage: &Usage| matches!(usage.name, Name::Ellipsis(_)) || usage.count == 1;
    let mut output: Vec<_> =
        (0..usages.len()).filter(|&label| is_in_output(&usages[label])).collect();
    output.sort_unstable_by_key(|&label| usages[label].name);
    output[..hidden].reverse();
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_names_the_label_and_both_operands() {
        let error = parse_einsum("ij,jk", &[&[2, 3], &[4, 5]]).unwrap_err();
        assert_eq!(error.to_string(), "label j is 3 in operand 0 [2, 3] but 4 in operand 1 [4, 5]");
    }

    #[test]
    fn implicit_output_is_the_ellipsis_then_ascii_order() {
        let network = parse_einsum("a...Z,...", &[&[2, 3, 4][..], &[5, 1]]).unwrap();
        assert_eq!(network.get_shape::<Vec<_>>(&network.output), [5, 3, 4, 2]);
    }

    #[test]
    fn random_text_never_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = ["a", "b", "C", ",", "->", "...", ".", " ", "-", "é"];
        let accepted = (0..50_000).filter(|_| {
            let text: String = (0..rng.usize(..8)).map(|_| pieces[rng.usize(..10)]).collect();
            let shapes: Vec<Vec<_>> = (0..rng.usize(1..3))
                .map(|_| (0..rng.usize(..3)).map(|_| rng.usize(..3)).collect())
                .collect();
            let parsed = parse_einsum(&text, &shapes.iter().map(Vec::as_slice).collect::<Vec<_>>());
            parsed.is_ok_and(|network| {
                assert!(
                    network
                        .inputs
                        .iter()
                        .map(|labels| network.get_shape::<Vec<_>>(labels))
                        .eq(shapes),
                    "{text}"
                );
                true
            })
        });
        assert!(accepted.count() > 1000);
    }
}
