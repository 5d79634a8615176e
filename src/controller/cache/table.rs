//! A map that can tell, at the end of a list, which entries the list did not have.

use std::collections::BTreeMap;
use std::rc::Rc;

pub struct Table<V> {
    rows: BTreeMap<Rc<str>, (V, u32)>,
    list: u32,
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), list: 0 }
    }
}

impl<V> Table<V> {
    pub fn begin_list(&mut self) {
        self.list = self.list.wrapping_add(1);
    }

    /// The keys that were not put since `begin_list`.
    pub fn vanished(&self) -> Vec<Rc<str>> {
        self.rows.iter().filter(|(_, (_, list))| *list != self.list).map(|(key, _)| key.clone()).collect()
    }

    /// `None` removes the row. Returns the old value.
    pub fn set(&mut self, key: &str, value: Option<V>) -> Option<V> {
        let old = match value {
            Some(value) => self.rows.insert(key.into(), (value, self.list)),
            None => self.rows.remove(key),
        };
        old.map(|(value, _)| value)
    }

    pub fn get(&self, key: &str) -> Option<&V> {
        self.rows.get(key).map(|(value, _)| value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut V> {
        self.rows.get_mut(key).map(|(value, _)| value)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &V)> {
        self.rows.iter().map(|(key, (value, _))| (&**key, value))
    }
}
