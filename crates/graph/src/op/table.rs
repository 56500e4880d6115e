//! Interning: from an op and the types of its operands to a signature.

use std::hash::Hasher;
use std::sync::Arc;

use hashbrown::HashTable;
use lockgrad_kernels::{Layout, room};
use smallvec::SmallVec;

use super::AnyOp;
use crate::Fault;
use crate::ir::{Signature, SignatureId, SignatureTable, TensorType, TensorTypeId};

const PREDICTION_COUNT: usize = 1024;

pub(crate) struct OpTable {
    /// By signature. There is none for a parameter, or for the nodes that fusion creates.
    ops: Vec<Option<Arc<dyn AnyOp>>>,
    ids_by_hash: HashTable<(u64, SignatureId)>,
    latest: SignatureId,
    /// By a hash of an op and the previous signature, the signature that the op had the last time.
    predictions: [SignatureId; PREDICTION_COUNT],
}

impl Default for OpTable {
    fn default() -> Self {
        OpTable {
            ops: Vec::new(),
            ids_by_hash: HashTable::new(),
            latest: 0,
            predictions: [0; PREDICTION_COUNT],
        }
    }
}

impl OpTable {
    #[inline(always)]
    pub fn get(&self, signature: SignatureId) -> Option<&Arc<dyn AnyOp>> {
        self.ops.get(signature as usize)?.as_ref()
    }

    /// Returns the signature of `op` on `operands`. The key is compared in full, never by its hash alone.
    #[inline(always)]
    pub fn intern(
        &mut self,
        signatures: &mut SignatureTable,
        op: &impl AnyOp,
        operands: impl ExactSizeIterator<Item = TensorTypeId> + Clone,
    ) -> Result<SignatureId, Fault> {
        let index =
            (op.make_hasher().finish() as usize).wrapping_add(self.latest as usize * 97) % PREDICTION_COUNT;
        let predicted = self.predictions[index];
        self.latest = match self.get(predicted) {
            Some(other)
                if signatures.get(predicted).has_operand_types(operands.clone())
                    && op.equals(other.as_ref()) =>
            {
                predicted
            }
            _ => self.find_or_insert(signatures, op, &operands.collect::<SmallVec<_, 4>>())?,
        };
        self.predictions[index] = self.latest;
        Ok(self.latest)
    }

    /// As [`intern`](Self::intern), without a prediction.
    pub fn find_or_insert(
        &mut self,
        signatures: &mut SignatureTable,
        op: &dyn AnyOp,
        operands: &[TensorTypeId],
    ) -> Result<SignatureId, Fault> {
        let mut hasher = op.make_hasher();
        operands.iter().for_each(|&type_id| hasher.write_u32(type_id));
        let hash = hasher.finish();
        let matches = |&(_, id): &(u64, SignatureId)| {
            signatures.get(id).has_operand_types(operands.iter().copied())
                && self.get(id).is_some_and(|other| op.equals(other.as_ref()))
        };
        match self.ids_by_hash.find(hash, matches) {
            Some(&(_, id)) => Ok(id),
            None => self.insert(signatures, hash, op, operands),
        }
    }

    #[cold]
    fn insert(
        &mut self,
        signatures: &mut SignatureTable,
        hash: u64,
        op: &dyn AnyOp,
        operands: &[TensorTypeId],
    ) -> Result<SignatureId, Fault> {
        // A signature consists of many small allocations, which abort if they fail. So the table checks periodically
        // that it could double.
        let table_bytes = if signatures.len().is_multiple_of(1024) { signatures.estimate_bytes() } else { 0 };
        room::check::<u8>(table_bytes + operands.len() * size_of::<Signature>())?;
        let types: Vec<&TensorType> = operands.iter().map(|&type_id| signatures.get_type(type_id)).collect();
        let id = signatures.add(op.get_name(), op.lower_erased(&types)?, operands);
        self.ops.resize(signatures.len(), None);
        self.ops[id as usize] = Some(op.to_shared());
        self.ids_by_hash.insert_unique(hash, (hash, id), |entry| entry.0);
        if op.is_row_wise()
            && signatures.get_type(operands[0]).layout.rank() > 1
            && signatures.get(id).size > 0
        {
            let (stack, mut row_operands) = (signatures.get_type(operands[0]), operands.to_vec());
            let (rows, (width, _)) = stack.layout.split_last();
            let row =
                TensorType { layout: Layout::contiguous(&[width]), contiguous: true, shared: None, ..*stack };
            row_operands[0] = signatures.intern_type(row);
            let row_signature = self.find_or_insert(signatures, op, &row_operands)?;
            signatures.set_rows(id, row_signature, rows);
        }
        Ok(id)
    }
}
