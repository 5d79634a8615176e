//! The keys, token and kubeconfigs of a throwaway control plane. The API server makes its own certificate.

use std::fs;
use std::path::Path;

use aws_lc_rs::rand::{self, SystemRandom};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as P256, EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;

/// The DER that turns a bare P-256 point into a SubjectPublicKeyInfo.
const P256_PUBLIC_KEY_HEADER: &[u8] =
    b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";

/// Writes `accounts.key` and `accounts.pub`, which sign and check service account tokens.
pub(crate) fn write_account_keys(folder: &Path) {
    let random = SystemRandom::new();
    let private = EcdsaKeyPair::generate_pkcs8(&P256, &random).expect("a new key");
    let pair = EcdsaKeyPair::from_pkcs8(&P256, private.as_ref()).expect("the key just made");
    let public = [P256_PUBLIC_KEY_HEADER, pair.public_key().as_ref()].concat();
    write_pem(&folder.join("accounts.key"), "PRIVATE KEY", private.as_ref());
    write_pem(&folder.join("accounts.pub"), "PUBLIC KEY", &public);
}

fn write_pem(path: &Path, label: &str, der: &[u8]) {
    let text = format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64_STANDARD.encode(der));
    fs::write(path, text).expect("to write a key");
}

/// Writes `tokens.csv` and returns the administrator's token.
pub(crate) fn write_admin_token(folder: &Path) -> String {
    let secret: [u8; 24] = rand::generate(&SystemRandom::new()).expect("random bytes").expose();
    let token = BASE64_URL_SAFE_NO_PAD.encode(secret);
    fs::write(folder.join("tokens.csv"), format!("{token},admin,admin,system:masters\n")).expect("to write");
    token
}

pub(crate) fn write_kubeconfig(path: &Path, address: &str, certificates: &Path, token: &str) {
    let server = json!({"server": format!("https://{address}"), "certificate-authority": certificates});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
    });
    fs::write(path, config.to_string()).expect("to write a kubeconfig");
}
