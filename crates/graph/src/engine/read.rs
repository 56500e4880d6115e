//! Copying values and derivatives out of the buffers.

use lockgrad_kernels::{Buffer, Layout, Real, Room, Rows, RowsMut, Transfer, Write, with_real};

use crate::Gradients;
use crate::engine::Engine;
use crate::ir::ARENA;
use crate::plan::GradientLayout;
use crate::record::NodeId;

impl Engine {
    /// Writes the value of a computed node to `target`, in row-major order.
    pub fn read_value<U: Real>(&self, id: NodeId, target: &mut [U]) {
        let (node, tensor) = (self.recorder.tape.node(id), self.recorder.get_type(id));
        self.read(
            self.storage.get_buffer(tensor.buffer),
            self.planner.values.get_offset(&node.location),
            &tensor.layout,
            target,
        );
    }

    /// Writes the gradient of a leaf to `target`, which holds zeros.
    pub fn read_gradient<U: Real>(&self, id: NodeId, target: &mut [U]) {
        self.read_derivative((&self.storage.gradients, &self.gradient_layout), id, target);
    }

    /// Writes the curvature of a leaf to `target`, which holds zeros.
    pub fn read_curvature<U: Real>(&self, id: NodeId, target: &mut [U]) {
        self.read_derivative((&self.storage.curvatures, &self.curvature_layout), id, target);
    }

    fn read_derivative<U: Real>(
        &self,
        (parameters, layout): (&Gradients, &GradientLayout),
        id: NodeId,
        target: &mut [U],
    ) {
        let (node, tensor) = (self.recorder.tape.node(id), self.recorder.get_type(id));
        if tensor.buffer != ARENA {
            parameters.read(self.storage.gradients.entries[tensor.buffer - 1].id, target);
        } else if let Some(offset) = layout.find_leaf(&node.location) {
            self.read(&self.storage.arena, offset, &tensor.layout, target);
        }
    }

    fn read<U: Real>(&self, buffer: &Buffer, start: usize, layout: &Layout, target: &mut [U]) {
        with_real!(buffer.precision(), T => {
            let mut convert = |values: &[T]| target.iter_mut().zip(values).for_each(|(slot, x)| *slot = x.convert());
            if layout.is_contiguous() {
                convert(buffer.as_slice().get(start..).unwrap_or_default());
            } else {
                let mut values = Vec::new();
                values.set_length(layout.size(), T::default());
                let from = Rows { data: buffer.as_slice().into(), starts: &[start] };
                let to = RowsMut { data: values.as_mut_slice().into(), starts: &[0], write: Write::Overwrite };
                Transfer::new(layout, &Layout::contiguous(layout.shape()), 1.0).run(self.settings.isa, from, to);
                convert(&values);
            }
        });
    }
}
