//! The `${...}` templates in which a class names a secret.

use crate::model::{Key, Map};

/// What the tokens of one template may stand for.
pub struct Scope<'a> {
    pub volume_name: &'a str,
    pub claim: &'a Key,
    /// A tenant chooses a claim's name and annotations, so they may never pick a secret's namespace.
    pub is_name: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TemplateError {
    #[error("error resolving value {template:?}: invalid tokens: {tokens:?}; {}", valid_tokens(*is_name))]
    Tokens { template: String, tokens: Vec<String>, is_name: bool },
    #[error("{0:?} is not a valid secret name: use up to 253 lowercase letters, digits, '-' and '.'")]
    Name(String),
    #[error("{0:?} is not a valid namespace name: use up to 63 lowercase letters, digits and '-'")]
    Namespace(String),
}

fn valid_tokens(is_name: bool) -> &'static str {
    match is_name {
        true => {
            "a name may use ${pv.name}, ${pvc.namespace}, ${pvc.name} and, for an annotation that the claim has, \
             ${pvc.annotations['KEY']}"
        }
        false => "a namespace may use ${pv.name} and ${pvc.namespace}",
    }
}

enum Piece<'a> {
    Text(&'a str),
    Token(&'a str),
}

impl Scope<'_> {
    pub fn expand(&self, template: &str, annotations: &Map) -> Result<String, TemplateError> {
        let mut result = String::new();
        let mut invalid = Vec::new();
        for piece in pieces(template) {
            match piece {
                Piece::Text(text) => result.push_str(text),
                Piece::Token(token) => {
                    let annotation = || annotations.get(self.annotation_key(token)?).map(String::as_str);
                    match self.fixed_value(token).or_else(annotation) {
                        Some(value) => result.push_str(value),
                        None => invalid.push(token.into()),
                    }
                }
            }
        }
        if invalid.is_empty() {
            return Ok(result);
        }
        Err(TemplateError::Tokens { template: template.into(), tokens: invalid, is_name: self.is_name })
    }

    /// Whether some annotations would make the template expand to `result`.
    pub fn can_give(&self, template: &str, result: &str) -> bool {
        // The known runs of text, with an annotation between each two.
        let mut runs = Vec::new();
        let mut run = String::new();
        for piece in pieces(template) {
            match piece {
                Piece::Text(text) => run.push_str(text),
                Piece::Token(token) => match self.fixed_value(token) {
                    Some(value) => run.push_str(value),
                    None if self.annotation_key(token).is_some() => runs.push(std::mem::take(&mut run)),
                    None => return false,
                },
            }
        }
        let Some((first, middle)) = runs.split_first() else { return run == result };
        // Taking each run at its earliest place never spoils a match, so there is no backtracking.
        let inner = result.strip_prefix(first).and_then(|rest| rest.strip_suffix(&run));
        inner
            .and_then(|rest| middle.iter().try_fold(rest, |rest, run| Some(rest.split_once(run)?.1)))
            .is_some()
    }

    fn fixed_value(&self, token: &str) -> Option<&str> {
        match token {
            "pv.name" => Some(self.volume_name),
            "pvc.namespace" => Some(&self.claim.namespace),
            "pvc.name" if self.is_name => Some(&self.claim.name),
            _ => None,
        }
    }

    fn annotation_key<'t>(&self, token: &'t str) -> Option<&'t str> {
        token.strip_prefix("pvc.annotations['")?.strip_suffix("']").filter(|_| self.is_name)
    }
}

fn pieces(template: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut rest = template;
    while let Some((text, after)) = rest.split_once('$') {
        let (piece, after) = after_dollar(after);
        pieces.extend([Piece::Text(text), piece]);
        rest = after;
    }
    pieces.push(Piece::Text(rest));
    pieces
}

/// Reads like a shell, as the Go sidecar does: `$word` and `$$` are tokens too, though never valid ones.
fn after_dollar(text: &str) -> (Piece<'_>, &str) {
    if let Some(braced) = text.strip_prefix('{') {
        return match braced.split_once('}') {
            Some(("", rest)) => (Piece::Text(""), rest),
            Some((token, rest)) => (Piece::Token(token), rest),
            None => (Piece::Text(""), braced),
        };
    }
    let rest = text
        .strip_prefix(['*', '#', '$', '@', '!', '?', '-'])
        .unwrap_or_else(|| text.trim_start_matches(|each: char| each.is_ascii_alphanumeric() || each == '_'));
    match text.strip_suffix(rest) {
        Some("") | None => (Piece::Text("$"), rest),
        Some(token) => (Piece::Token(token), rest),
    }
}
