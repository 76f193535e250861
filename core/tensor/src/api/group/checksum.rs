//! Checking that the processes of a group were given the same operands.

use einsmith_ir::{Element, Result, fail};
use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3Default;

use super::devices::Group;
use crate::api::tensor::Tensor;

/// An operand is downloaded in chunks of this size, so that the host needs no copy of all of it.
const CHUNK_BYTES: usize = 4 << 20;

impl Group {
    /// Fails in every process unless all have the same bits in `operands`, which are row-major.
    pub(super) fn compare_operands<T: Element>(&self, operands: &[Tensor<T>]) -> Result<()> {
        let status_exchange = &self.status_exchange;
        let operand_counts = status_exchange.gather(operands.len() as u64);
        // A wrong operand count has a clearer error, which the plan reports.
        if operand_counts.len() == 1 || !operand_counts.iter().all_equal() {
            return Ok(());
        }
        let checksums = operands.iter().map(compute_checksum).try_collect();
        let checksums: Vec<u64> =
            status_exchange.exchange_status("computing checksums", checksums)?;
        // One exchange covers a network of many operands, unless they differ.
        if status_exchange
            .gather(super::processes::compute_fingerprint(&checksums))
            .iter()
            .all_equal()
        {
            return Ok(());
        }
        for (index, checksum) in checksums.into_iter().enumerate() {
            let by_rank = status_exchange.gather(checksum);
            if let Some(rank) = by_rank.iter().position(|&other| other != by_rank[0]) {
                fail!(Device, "operand {index} has different values on rank {rank} than on rank 0");
            }
        }
        Ok(())
    }
}

fn compute_checksum<T: Element>(operand: &Tensor<T>) -> Result<u64> {
    let byte_count = operand.len() * size_of::<T>();
    let (mut hasher, mut buffer) = (Xxh3Default::new(), vec![0; byte_count.min(CHUNK_BYTES)]);
    for offset in (0..byte_count).step_by(CHUNK_BYTES) {
        let chunk = &mut buffer[..CHUNK_BYTES.min(byte_count - offset)];
        // SAFETY: a row-major tensor has `byte_count` initialised bytes at its address.
        unsafe { operand.device().backend().download(operand.view.address() + offset, chunk)? };
        hasher.update(chunk);
    }
    Ok(hasher.digest())
}
