//! The latest attempt of each cell of a run, indexed by cell number.

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use gridci_proto::CellNumber;

use crate::model::Cell;

/// Maps cell numbers to cells. `Cell` is large, so the `Arc` keeps it out of the partially filled
/// B-tree nodes and lets an uncommitted change share it without a copy.
#[derive(Default)]
pub struct CellMap(BTreeMap<CellNumber, Arc<Cell>>);

impl CellMap {
    pub fn get(&self, number: &CellNumber) -> Option<&Cell> {
        self.0.get(number).map(Arc::as_ref)
    }

    pub fn get_arc_mut(&mut self, number: CellNumber) -> Option<&mut Arc<Cell>> {
        self.0.get_mut(&number)
    }

    pub fn values(&self) -> impl Iterator<Item = &Cell> {
        self.0.values().map(Arc::as_ref)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn insert(&mut self, cell: Cell) {
        self.0.insert(cell.number, cell.into());
    }

    pub fn remove(&mut self, number: CellNumber) -> Option<Cell> {
        self.0.remove(&number).map(Arc::unwrap_or_clone)
    }
}

impl Index<&CellNumber> for CellMap {
    type Output = Cell;

    fn index(&self, number: &CellNumber) -> &Cell {
        &self.0[number]
    }
}
