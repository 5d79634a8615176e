//! The steps that several plugins share in translating a class. Parameter names match in any case.

use std::collections::BTreeSet;

use super::error::ClassError;
use super::zones::{BETA, CURRENT};
use crate::model::{AllowedTerm, AllowedValues, Class, Map};
use crate::plan::parameters::FSTYPE;

/// Removes a parameter in all its spellings, which must agree.
pub fn take(parameters: &mut Map, name: &str) -> Result<Option<String>, ClassError> {
    let spellings: Vec<_> = parameters.extract_if(.., |key, _| key.eq_ignore_ascii_case(name)).collect();
    let Some((key, value)) = spellings.first() else { return Ok(None) };
    match spellings.iter().find(|(_, other)| other != value) {
        Some((other, _)) => Err(disagreement(key, other)),
        None => Ok(Some(value.clone())),
    }
}

/// Sets the parameter `key`, which `origin` implies, unless the class itself says otherwise.
pub fn imply(parameters: &mut Map, origin: &str, key: &str, value: &str) -> Result<(), ClassError> {
    match parameters.insert(key.into(), value.into()) {
        Some(given) if given != value => Err(disagreement(origin, key)),
        _ => Ok(()),
    }
}

/// Makes `fstype` the sidecar's parameter rather than the driver's.
pub fn reserve_fstype(class: &mut Class) -> Result<(), ClassError> {
    match take(&mut class.parameters, "fstype")? {
        Some(fstype) => imply(&mut class.parameters, "fstype", FSTYPE, &fstype),
        None => Ok(()),
    }
}

/// Turns the parameter `zone` or `zones` into `allowedTopologies`, and all zone keys into the driver's.
pub fn translate_zones(class: &mut Class, zone_key: &str) -> Result<(), ClassError> {
    let zone = take(&mut class.parameters, "zone")?.map(|zone| vec![zone]);
    let zones = take(&mut class.parameters, "zones")?
        .map(|list| {
            list.split(',').map(str::trim).filter(|zone| !zone.is_empty()).map(String::from).collect()
        })
        .filter(|zones: &Vec<String>| !zones.is_empty());
    if let (Some(zone), Some(zones)) = (&zone, &zones)
        && BTreeSet::from_iter(zone) != BTreeSet::from_iter(zones)
    {
        return Err(disagreement("zone", "zones"));
    }
    if let Some(values) = zone.or(zones) {
        if !class.allowed_topologies.is_empty() {
            return Err(ClassError::ZonesAndTopologies);
        }
        let match_label_expressions = vec![AllowedValues { key: zone_key.into(), values }];
        class.allowed_topologies.push(AllowedTerm { match_label_expressions });
    }
    rename_zone_keys(class, zone_key);
    Ok(())
}

pub fn rename_zone_keys(class: &mut Class, zone_key: &str) {
    for expression in expressions(class).filter(|each| each.key == CURRENT.zone || each.key == BETA.zone) {
        expression.key = zone_key.into();
    }
}

pub fn expressions(class: &mut Class) -> impl Iterator<Item = &mut AllowedValues> {
    class.allowed_topologies.iter_mut().flat_map(|term| &mut term.match_label_expressions)
}

fn disagreement(one: &str, other: &str) -> ClassError {
    ClassError::Disagree(one.into(), other.into())
}
