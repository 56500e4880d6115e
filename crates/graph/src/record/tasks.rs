//! The task graph of a tape, which is what is scheduled and planned.
//!
//! A view has no task. Nor has a common subexpression: a node with the signature, the operand values and the immediates
//! of an earlier one. Both remain nodes, for errors and [gradients](crate::Graph::gradients), but their values belong
//! to another node's task. So a word that occurs twice in a batch is looked up and projected once.

use std::hash::{BuildHasher, Hasher};
use std::num::NonZero;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use lockgrad_kernels::{OutOfMemory, Room, inlined, room};

use crate::ir::SignatureId;
use crate::record::NodeId;

/// Further consumers of a value, and all but the first of a leaf, are found through the hash table.
const MAX_LISTED_USERS: usize = 6;

type Link = Option<NonZero<TaskId>>;

/// The index of a task in the [`TaskGraph`].
pub(crate) type TaskId = u32;

/// The location of a node's value.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ValueLocation {
    pub task: TaskId,
    /// The offset from the task's address. The address of a leaf is 0.
    pub offset: usize,
    /// Whether the value contains each element of the task exactly once.
    pub whole: bool,
    /// Whether the task is a leaf, which is never computed.
    pub is_leaf: bool,
    /// Whether no gradient may pass to the task.
    pub is_detached: bool,
}

/// A value with storage of its own: a leaf, or something to compute.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Task {
    /// The first node that has this value.
    pub node: NodeId,
    pub signature: SignatureId,
    /// The length of the longest path of computed tasks that ends here. Only a leaf's is 0.
    pub depth: u32,
    first_operand: u32,
    arity: u32,
    pub first_immediate: u32,
    /// A linked list of the first tasks whose latest operand this is, and the link in the list that contains this task.
    first_user: Link,
    next_user: Link,
}

#[derive(Default, PartialEq, Eq)]
pub(crate) struct TaskGraph {
    pub tasks: Vec<Task>,
    /// The operands of all tasks, concatenated.
    operands: Vec<ValueLocation>,
}

/// Finds the common subexpressions that are in no linked list.
#[derive(Default)]
pub(crate) struct CseTable {
    later_users: HashTable<(u32, TaskId)>,
    /// Earlier tasks are not merged with.
    first: TaskId,
}

impl CseTable {
    /// Prevents new nodes from being merged with any task of `task_graph`.
    pub fn reset(&mut self, task_graph: &TaskGraph) {
        self.later_users.clear();
        self.first = task_graph.tasks.len() as TaskId;
    }

    fn find_or_insert(&mut self, hash: u32, is_same: &dyn Fn(TaskId) -> bool, new: TaskId) -> TaskId {
        // The table uses both the high and the low bits of a hash.
        let widen = |hash: u32| u64::from(hash) * 0x1_0000_0001;
        // If the table cannot grow, equal tasks are only computed again.
        let is_full = self.later_users.len() == self.later_users.capacity();
        if is_full && room::check::<[u64; 4]>(self.later_users.len()).is_err() {
            self.later_users.clear();
        }
        let matches = |&(known, id): &(u32, TaskId)| known == hash && is_same(id);
        self.later_users.entry(widen(hash), matches, |entry| widen(entry.0)).or_insert((hash, new)).get().1
    }
}

/// A node that needs a task.
#[derive(Clone, Copy)]
pub(super) struct TaskRequest<'a> {
    pub node: NodeId,
    pub signature: SignatureId,
    /// The immediates of the tape, which end with those of this node.
    pub immediates: &'a [usize],
    pub first_immediate: u32,
}

impl TaskGraph {
    #[inline(always)]
    pub fn task(&self, id: TaskId) -> &Task {
        &self.tasks[id as usize]
    }

    #[inline(always)]
    pub fn operands(&self, task: &Task) -> &[ValueLocation] {
        &self.operands[task.first_operand as usize..][..task.arity as usize]
    }

    /// Reserves capacity for these total counts.
    pub(super) fn try_reserve(&mut self, tasks: usize, operands: usize) -> Result<(), OutOfMemory> {
        self.tasks.try_make_room(tasks - self.tasks.len())?;
        self.operands.try_make_room(operands - self.operands.len())
    }

    pub fn copy_from(&mut self, other: &TaskGraph) {
        self.clear();
        self.try_reserve(other.tasks.len(), other.operands.len()).unwrap_or_else(|error| room::throw(error));
        self.tasks.clone_from(&other.tasks);
        self.operands.clone_from(&other.operands);
    }

    pub fn clear(&mut self) {
        self.tasks.clear();
        self.operands.clear();
    }

    pub(super) fn add_leaf(&mut self, request: TaskRequest, offset: usize) -> ValueLocation {
        ValueLocation {
            task: self.push(&request, [].into_iter(), 0),
            offset,
            whole: true,
            is_leaf: true,
            is_detached: false,
        }
    }

    /// Adds a task to compute, unless `cse_table` is given and an equal one exists.
    #[inline(always)]
    pub(super) fn add<'a>(
        &mut self,
        request: TaskRequest,
        operands: impl ExactSizeIterator<Item = &'a ValueLocation> + Clone,
        cse_table: Option<&mut CseTable>,
    ) -> ValueLocation {
        let (new, mut latest, mut depth) = (self.tasks.len() as TaskId, 0, 0);
        for operand in operands.clone() {
            (latest, depth) = (operand.task.max(latest), self.task(operand.task).depth.max(depth));
        }
        let original = match cse_table {
            Some(cse_table) => match &mut self.tasks[latest as usize] {
                Task { first_user: vacant @ None, .. } => {
                    *vacant = NonZero::new(new);
                    new
                }
                _ => self.find_equal_task(&request, operands.clone(), latest, cse_table),
            },
            None => new,
        };
        let task = if original == new { self.push(&request, operands, depth + 1) } else { original };
        ValueLocation { task, offset: 0, whole: true, is_leaf: false, is_detached: false }
    }

    #[inline(always)]
    fn push<'a>(
        &mut self,
        request: &TaskRequest,
        operands: impl ExactSizeIterator<Item = &'a ValueLocation>,
        depth: u32,
    ) -> TaskId {
        let &TaskRequest { node, signature, first_immediate, .. } = request;
        let (first_operand, arity) = (self.operands.len() as u32, operands.len() as u32);
        for &operand in operands {
            self.operands.push(operand);
        }
        self.tasks.push(Task {
            node,
            signature,
            depth,
            first_operand,
            arity,
            first_immediate,
            first_user: None,
            next_user: None,
        });
        self.tasks.len() as TaskId - 1
    }

    /// Returns an existing task that equals `request`, or else the ID of the next task, which it registers.
    #[inline(always)]
    fn find_equal_task<'a>(
        &mut self,
        request: &TaskRequest,
        operands: impl Iterator<Item = &'a ValueLocation> + Clone,
        latest: TaskId,
        cse_table: &mut CseTable,
    ) -> TaskId {
        let TaskRequest { signature, immediates: all_immediates, first_immediate, .. } = *request;
        let (new, immediates) = (self.tasks.len() as TaskId, &all_immediates[first_immediate as usize..]);
        let is_same = inlined(
            #[inline(always)]
            |task_graph: &TaskGraph, id: TaskId| {
                let old = task_graph.task(id);
                old.signature == signature
                    && operands
                        .clone()
                        .zip(task_graph.operands(old))
                        .all(|(new, old)| (new.task, new.offset) == (old.task, old.offset))
                    && immediates
                        .iter()
                        .zip(&all_immediates[old.first_immediate as usize..])
                        .all(|(new, old)| new == old)
            },
        );
        let Task { first_user: mut link, depth, .. } = *self.task(latest);
        for listed in 1.. {
            let Some(user) = link.map(NonZero::get) else { break };
            if user >= cse_table.first && is_same(self, user) {
                return user;
            }
            link = self.task(user).next_user;
            if link.is_none() && listed < MAX_LISTED_USERS && depth > 0 {
                self.tasks[user as usize].next_user = NonZero::new(new);
                return new;
            }
        }
        let mut hasher = FixedState::default().build_hasher();
        hasher.write_u32(signature);
        operands
            .clone()
            .for_each(|location| hasher.write_u32(location.task ^ (location.offset as u32).rotate_left(20)));
        immediates.iter().for_each(|&immediate| hasher.write_usize(immediate));
        cse_table.find_or_insert(hasher.finish() as u32, &|id| is_same(self, id), new)
    }
}
