//! A random circuit on a grid of qubits, as a tensor network and as a state vector.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_PI_4, FRAC_PI_6};

use einsmith::ndarray::linalg::kron;
use einsmith::ndarray::{Array2, ArrayD, Axis, array};
use einsmith::{C32, Network};

const ZERO: C32 = C32::new(0.0, 0.0);
const ONE: C32 = C32::new(1.0, 0.0);

/// A 4 × 4 unitary on two qubits, of which the first is the more significant.
struct Gate {
    qubits: [usize; 2],
    matrix: Array2<C32>,
}

pub struct Circuit {
    qubits: usize,
    gates: Vec<Gate>,
}

impl Circuit {
    /// Each layer couples one of four sets of neighbours, after a random rotation of each.
    pub fn random(rows: usize, columns: usize, depth: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut gates = Vec::new();
        for pattern in [0, 1, 2, 3, 2, 3, 0, 1].into_iter().cycle().take(depth) {
            for (row, column) in itertools::iproduct!(0..rows, 0..columns) {
                let (to_row, to_column) =
                    if pattern < 2 { (row, column + 1) } else { (row + 1, column) };
                if (row + column) % 2 == pattern % 2 && to_row < rows && to_column < columns {
                    let qubits = [row * columns + column, to_row * columns + to_column];
                    let matrix = coupler().dot(&kron(&rotation(&mut rng), &rotation(&mut rng)));
                    gates.push(Gate { qubits, matrix });
                }
            }
        }
        Self { qubits: rows * columns, gates }
    }

    /// The network for the amplitudes in which all but the last `open` qubits end as 0.
    pub fn network(&self, open: usize) -> einsmith::Result<(Network, Vec<ArrayD<C32>>)> {
        let first_open = self.qubits - open;
        let (mut inputs, mut arrays) = (Vec::new(), Vec::new());
        // The label of each qubit's wire, once a gate has touched it.
        let mut wires = vec![None; self.qubits];
        let mut labels = 0..;
        for (index, Gate { qubits, matrix }) in self.gates.iter().enumerate() {
            let is_used_later = |qubit: usize| {
                qubit >= first_open
                    || self.gates[index + 1..].iter().any(|g| g.qubits.contains(&qubit))
            };
            let before = qubits.map(|qubit| wires[qubit]);
            let after = qubits.map(|qubit| is_used_later(qubit).then(|| labels.next()).flatten());
            qubits.iter().zip(after).for_each(|(&qubit, label)| wires[qubit] = label);

            // A wire that starts or ends here is fixed at 0.
            let axes = [after, before].concat();
            let mut array =
                ArrayD::from_shape_fn(vec![2; 4], |i| matrix[[2 * i[0] + i[1], 2 * i[2] + i[3]]]);
            for axis in (0..4).rev().filter(|&axis| axes[axis].is_none()) {
                array = array.index_axis(Axis(axis), 0).as_standard_layout().into_owned();
            }
            inputs.push(axes.into_iter().flatten().collect::<Vec<_>>());
            arrays.push(array);
        }
        let output: Vec<_> = wires[first_open..].iter().flatten().copied().collect();
        Ok((Network::new(inputs, output, vec![2; labels.start])?, arrays))
    }

    /// Every amplitude, by applying the gates one by one. Qubit 0 is the most significant.
    pub fn state_vector(&self) -> Vec<C32> {
        let mut state = vec![ZERO; 1 << self.qubits];
        state[0] = ONE;
        for Gate { qubits, matrix } in &self.gates {
            let [high, low] = qubits.map(|qubit| 1 << (self.qubits - 1 - qubit));
            let rows: [[C32; 4]; 4] =
                std::array::from_fn(|i| std::array::from_fn(|j| matrix[[i, j]]));
            for base in (0..state.len()).filter(|index| index & (high | low) == 0) {
                let indices = [base, base | low, base | high, base | high | low];
                let old = indices.map(|index| state[index]);
                for (index, row) in indices.into_iter().zip(&rows) {
                    state[index] = row.iter().zip(old).map(|(factor, value)| factor * value).sum();
                }
            }
        }
        state
    }
}

/// A quarter turn about X, Y or the axis between them.
fn rotation(rng: &mut fastrand::Rng) -> Array2<C32> {
    let axis = C32::cis(FRAC_PI_4 * f32::from(rng.u8(..3)));
    array![[ONE, -C32::i() * axis.conj()], [-C32::i() * axis, ONE]].mapv(|x| x * FRAC_1_SQRT_2)
}

/// fSim(π/2, π/6).
fn coupler() -> Array2<C32> {
    array![
        [ONE, ZERO, ZERO, ZERO],
        [ZERO, ZERO, -C32::i(), ZERO],
        [ZERO, -C32::i(), ZERO, ZERO],
        [ZERO, ZERO, ZERO, C32::cis(-FRAC_PI_6)],
    ]
}
