//! Every StorageClass. There are few, and a PV of ours may name any of them.

use std::rc::Rc;

use super::table::Table;
use crate::model::{Class, Meta};

#[derive(Default)]
pub struct Classes(Table<Rc<Class>>);

impl Classes {
    pub fn begin_list(&mut self) {
        self.0.begin_list();
    }

    pub fn vanished(&self) -> Vec<Rc<str>> {
        self.0.vanished()
    }

    /// `None` if the class is gone. Says whether anything that decides our work has changed.
    pub fn set(&mut self, name: &str, class: Option<Class>) -> bool {
        let new = class.map(|class| {
            let Meta { name, uid, .. } = class.metadata;
            Rc::new(Class { metadata: Meta { name, uid, ..Meta::default() }, ..class })
        });
        self.0.set(name, new.clone()) != new
    }

    pub fn get(&self, name: &str) -> Option<Rc<Class>> {
        self.0.get(name).cloned()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rc<Class>> {
        self.0.iter().map(|(_, class)| class)
    }
}
