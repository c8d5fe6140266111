//! Rust's side of `benches/python/run`: one request on each line, and its seconds in reply.

#[path = "../checkpoint/workload.rs"]
mod workload;

use std::time::Instant;

use serde_json::json;
use shardpoint::{BoxError, Checkpoint, Checkpointer};

fn main() -> Result<(), BoxError> {
    let tensors = workload::generate();
    let mut restored = tensors.clone();
    let checkpointer = Checkpointer::builder().budget_bytes(2 << 30).build()?;
    checkpointer.warm_for(&workload::state(&tensors, None)?)?;
    println!(
        "{}",
        json!(Vec::from_iter(tensors.iter().map(|t| (&t.name, &t.shape))))
    );

    for line in std::io::stdin().lines() {
        let [action, path]: [String; 2] = serde_json::from_str(&line?)?;
        if action == "restore" {
            restored
                .iter_mut()
                .for_each(|tensor| tensor.values.fill(0.0));
        }
        let (started, mut new) = (Instant::now(), None);
        match &*action {
            "stall" => {
                drop(checkpointer.save_in_background(path, &workload::state(&tensors, None)?)?)
            }
            "save" => _ = shardpoint::save(path, &workload::state(&tensors, None)?)?,
            "restore" => {
                Checkpoint::open(path)?.restore_into(&mut workload::targets(&mut restored)?)?;
            }
            _ => new = Some(Checkpoint::open(path)?.read_all()?),
        }
        let seconds = started.elapsed().as_secs_f64();
        checkpointer.wait_until_finished()?;
        assert!(action != "restore" || restored == tensors);
        if let Some(arrays) = new {
            for tensor in &tensors {
                assert!(arrays.get(&tensor.name)?.as_slice::<f32>()? == tensor.values);
            }
        }
        println!("{seconds}");
    }
    Ok(())
}
