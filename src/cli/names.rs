//! The API server's rules for names, so that a flag that could only ever be rejected is caught at start.

pub fn is_namespace(text: &str) -> bool {
    text.len() <= 63 && is_dns_part(text)
}

pub fn is_object_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_part)
}

pub fn is_label(key: &str, value: &str) -> bool {
    let key_fits = match key.split_once('/') {
        Some((domain, name)) => is_object_name(domain) && is_label_part(name),
        None => is_label_part(key),
    };
    key_fits && (value.is_empty() || is_label_part(value))
}

fn is_dns_part(text: &str) -> bool {
    is_word(text, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-")
}

fn is_label_part(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn is_word(text: &str, plain: fn(char) -> bool, inner: &str) -> bool {
    text.starts_with(plain) && text.ends_with(plain) && text.chars().all(|c| plain(c) || inner.contains(c))
}
