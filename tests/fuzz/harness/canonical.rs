//! The canonical checksum, written from `docs/format.md` and not from the library.

use std::collections::BTreeMap;

use shardpoint::serde_json::Value;

pub fn checksum(value: &Value) -> u32 {
    let mut form = Vec::new();
    encode(value, &mut form);
    crc_fast::crc32_iscsi(&form)
}

fn encode(value: &Value, form: &mut Vec<u8>) {
    let (tag, word) = match value {
        Value::Null => (b'n', 0),
        Value::Bool(flag) => (b'b', u64::from(*flag)),
        Value::Number(number) => match number.as_i128() {
            Some(large) if large > 1 << 53 => (b'+', large as u64),
            Some(large) if large < -(1 << 53) => (b'-', -large as u64),
            _ => (b'f', number.as_f64().unwrap().to_bits()),
        },
        Value::String(text) => (b's', text.len() as u64),
        Value::Array(items) => (b'a', items.len() as u64),
        Value::Object(members) => (b'o', members.len() as u64),
    };
    form.push(tag);
    form.extend(word.to_le_bytes());
    match value {
        Value::String(text) => form.extend(text.bytes()),
        Value::Array(items) => items.iter().for_each(|item| encode(item, form)),
        Value::Object(members) => {
            for (key, member) in BTreeMap::from_iter(members) {
                encode(&key.as_str().into(), form);
                encode(member, form);
            }
        }
        _ => {}
    }
}
