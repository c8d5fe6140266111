//! Trains a small character-level language model with Adam, and checkpoints in the background.
//! Then it starts again from a checkpoint half-way, and ends on the same bits.

use std::path::Path;

use serde::{Deserialize, Serialize};
use shardpoint::{Array, BoxError, Checkpoint, Checkpointer, SaveOptions, State, Target, Targets};

const TEXT: &[u8] = include_bytes!("../LICENSE-APACHE");
const VOCABULARY: usize = 128;
const CONTEXT: usize = 4;
const HIDDEN: usize = 96;
const BATCH: usize = 64;

/// Each character of the context adds a row of `embed` to the hidden layer, from which `output`
/// predicts the next character.
const LAYERS: [(&str, [usize; 2]); 2] = [
    ("embed", [CONTEXT * VOCABULARY, HIDDEN]),
    ("output", [VOCABULARY, HIDDEN]),
];

/// A weight and Adam's two moments of it.
struct Layer {
    weight: Vec<f32>,
    mu: Vec<f32>,
    nu: Vec<f32>,
}

/// All that a resumed job needs beside the arrays.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Position {
    step: i32,
    random: u64,
}

struct Trainer {
    layers: [Layer; 2],
    position: Position,
}

fn main() -> Result<(), BoxError> {
    env_logger::init();
    train_and_resume(250)
}

fn train_and_resume(save_every: i32) -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let last_step = 4 * save_every;
    let checkpointer = Checkpointer::builder().budget_bytes(64 << 20).build()?;
    let mut trainer = Trainer::new();
    while trainer.position.step < last_step {
        let loss = trainer.step();
        let step = trainer.position.step;
        if step == 1 || step % save_every == 0 {
            println!("step {step}: loss {loss:.3}");
            trainer.save(&checkpointer, &dir.path().join(step.to_string()))?;
        }
    }
    checkpointer.close()?;

    let mut resumed = Trainer::restore(&dir.path().join((last_step / 2).to_string()))?;
    println!("resumed from step {}", resumed.position.step);
    while resumed.position.step < last_step {
        resumed.step();
    }
    assert!(resumed.bits() == trainer.bits() && resumed.position == trainer.position);
    println!("at step {last_step}, it has the same bits as the run that never stopped");
    Ok(())
}

impl Trainer {
    /// Returns after one copy of the arrays. Training goes on while they are written.
    fn save(&self, checkpointer: &Checkpointer, path: &Path) -> Result<(), BoxError> {
        let mut state = State::new();
        for ((name, shape), layer) in LAYERS.iter().zip(&self.layers) {
            state.insert(
                format!("params/{name}"),
                Array::from_slice(&layer.weight, shape)?,
            )?;
            state.insert(
                format!("adam/mu/{name}"),
                Array::from_slice(&layer.mu, shape)?,
            )?;
            state.insert(
                format!("adam/nu/{name}"),
                Array::from_slice(&layer.nu, shape)?,
            )?;
        }
        state.set_metadata("position", self.position)?;
        let step = self.position.step;
        let options = SaveOptions::new().on_commit(move |stats| {
            println!("  step {step} is durable: {stats}");
            Ok(())
        });
        checkpointer.save_in_background_with(path, &state, options)?;
        Ok(())
    }

    fn restore(path: &Path) -> Result<Self, BoxError> {
        let (saved, mut trainer) = (Checkpoint::open(path)?, Self::new());
        let mut targets = Targets::new();
        for ((name, shape), layer) in LAYERS.iter().zip(&mut trainer.layers) {
            targets.insert(
                format!("params/{name}"),
                Target::new(&mut layer.weight, shape)?,
            )?;
            targets.insert(
                format!("adam/mu/{name}"),
                Target::new(&mut layer.mu, shape)?,
            )?;
            targets.insert(
                format!("adam/nu/{name}"),
                Target::new(&mut layer.nu, shape)?,
            )?;
        }
        saved.restore_into(&mut targets)?;
        trainer.position = saved.metadata().get("position")?;
        Ok(trainer)
    }

    fn new() -> Self {
        let mut position = Position { step: 0, random: 1 };
        let layers = LAYERS.map(|(_, [rows, columns])| Layer {
            weight: Vec::from_iter(
                (0..rows * columns).map(|_| position.draw(201) as f32 / 1e3 - 0.1),
            ),
            mu: vec![0.0; rows * columns],
            nu: vec![0.0; rows * columns],
        });
        Self { layers, position }
    }

    /// Learns from one batch, and returns its loss.
    fn step(&mut self) -> f32 {
        let mut gradients = LAYERS.map(|(_, [rows, columns])| vec![0.0; rows * columns]);
        let mut loss = 0.0;
        for _ in 0..BATCH {
            let start = self.position.draw(TEXT.len() - CONTEXT);
            loss += self.backpropagate(&TEXT[start..=start + CONTEXT], &mut gradients);
        }
        self.position.step += 1;
        let unbias = |beta: f32| 1.0 - beta.powi(self.position.step);
        let rate = 0.01 * unbias(0.99).sqrt() / unbias(0.9);
        for (layer, gradient) in self.layers.iter_mut().zip(gradients) {
            for (i, gradient) in gradient.into_iter().enumerate() {
                layer.mu[i] = 0.9 * layer.mu[i] + 0.1 * gradient;
                layer.nu[i] = 0.99 * layer.nu[i] + 0.01 * gradient * gradient;
                layer.weight[i] -= rate * layer.mu[i] / (layer.nu[i].sqrt() + 1e-6);
            }
        }
        loss / BATCH as f32
    }

    /// Adds the gradients for predicting the last character of `text`, and returns the loss.
    fn backpropagate(&self, text: &[u8], [d_embed, d_output]: &mut [Vec<f32>; 2]) -> f32 {
        let [embed, output] = self.layers.each_ref().map(|layer| &layer.weight);
        let token = |i: usize| usize::from(text[i]) % VOCABULARY;
        let rows: [usize; CONTEXT] = std::array::from_fn(|i| (i * VOCABULARY + token(i)) * HIDDEN);
        let hidden: [f32; HIDDEN] =
            std::array::from_fn(|h| rows.iter().map(|row| embed[row + h]).sum::<f32>().tanh());
        let score = |row: &[f32]| {
            row.iter()
                .zip(hidden)
                .map(|(w, h)| w * h)
                .sum::<f32>()
                .exp()
        };
        let scores: Vec<f32> = output.chunks(HIDDEN).map(score).collect();
        let total: f32 = scores.iter().sum();

        let mut d_hidden = [0.0; HIDDEN];
        for (next, score) in scores.iter().enumerate() {
            let error = score / total - f32::from(next == token(CONTEXT));
            for h in 0..HIDDEN {
                d_output[next * HIDDEN + h] += error * hidden[h];
                d_hidden[h] += error * output[next * HIDDEN + h];
            }
        }
        for row in rows {
            for h in 0..HIDDEN {
                d_embed[row + h] += d_hidden[h] * (1.0 - hidden[h] * hidden[h]);
            }
        }
        (total / scores[token(CONTEXT)]).ln()
    }

    fn bits(&self) -> Vec<u32> {
        let arrays = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.weight, &layer.mu, &layer.nu]);
        arrays.flatten().map(|value| value.to_bits()).collect()
    }
}

impl Position {
    /// A random number below `bound`.
    fn draw(&mut self, bound: usize) -> usize {
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.random >> 33) as usize % bound
    }
}

#[test]
fn a_resumed_run_ends_on_the_same_bits() -> Result<(), BoxError> {
    train_and_resume(3)
}
