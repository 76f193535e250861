//! The partition function of the Ising model on a torus, as a tensor network.
//!
//! Each spin is a label of extent 2, and each bond a 2 × 2 matrix of Boltzmann weights. Contracting
//! the 128 matrices sums over all 2⁶⁴ states.

use einsmith::ndarray::array;
use einsmith::{Network, PlanOptions};

const EXTENT: usize = 8;

fn main() -> einsmith::Result<()> {
    let device = einsmith::detect()?;
    let spin = |row: usize, column: usize| row % EXTENT * EXTENT + column % EXTENT;
    let bonds: Vec<[usize; 2]> = (0..EXTENT * EXTENT)
        .map(|site| (site / EXTENT, site % EXTENT))
        .flat_map(|(r, c)| [[spin(r, c), spin(r + 1, c)], [spin(r, c), spin(r, c + 1)]])
        .collect();

    // The path is found and the kernels are compiled once, for all temperatures.
    let network = Network::new(&bonds, [], [2; EXTENT * EXTENT])?;
    let plan = network.plan::<f64>(&device, PlanOptions::default())?;
    println!("{} bonds, {} multiply-adds, on {device}", bonds.len(), plan.multiply_adds());

    println!("temperature  ln Z per spin");
    for temperature in [1.0, 2.0, 2.269185, 3.0, 5.0] {
        let (aligned, opposed) = (f64::exp(1.0 / temperature), f64::exp(-1.0 / temperature));
        let weights = device.tensor(&array![[aligned, opposed], [opposed, aligned]])?;
        let z = plan.run(bonds.iter().map(|_| &weights))?.item()?;
        println!("{temperature:11.6}  {:.6}", z.ln() / (EXTENT * EXTENT) as f64);
    }
    Ok(())
}
