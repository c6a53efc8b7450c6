//! Runs distilgpt2 on 1, 2 or 4 ranks, with the same logits on each.

mod model;

use std::io::{self, Write};
use std::path::PathBuf;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{Device, Tensor};
use clap::Parser;
use roundel::{Codec, Communicator, codecs};
use tokenizers::Tokenizer;
use xxhash_rust::xxh3::Xxh3;

use crate::model::{MOST_TOKENS, Model, PIECES, log_softmax};

/// Generates text with a tensor-parallel GPT-2, on a thread for each rank, and prints a hash of all its logits.
#[derive(Parser)]
struct Arguments {
    /// A folder with model.safetensors and tokenizer.json, from huggingface.co/distilbert/distilgpt2.
    model: PathBuf,
    /// 1, 2 or 4.
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// The text to go on from.
    #[arg(long, default_value = "The best way to make a computer faster is")]
    prompt: String,
    /// How many tokens to generate.
    #[arg(long, default_value_t = 20)]
    tokens: usize,
    /// int8, fp8 or bfloat16, in place of the invariant summation.
    #[arg(long, value_parser = codec)]
    codec: Option<Codec>,
    /// Gives the perplexity of a text file instead.
    #[arg(long, value_name = "FILE")]
    perplexity: Option<PathBuf>,
}

fn codec(name: &str) -> Result<Codec, String> {
    let found = codecs::ALL
        .iter()
        .find(|codec| codec.name().eq_ignore_ascii_case(name));
    found
        .copied()
        .ok_or(format!("choose from {:?}", codecs::ALL))
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    ensure!(
        PIECES.is_multiple_of(arguments.ranks),
        "--ranks must divide {PIECES}"
    );
    let [weights, tokenizer] =
        ["model.safetensors", "tokenizer.json"].map(|name| arguments.model.join(name));
    let unreadable = |path: &PathBuf| format!("cannot read {}", path.display());
    let weights = candle_core::safetensors::load(&weights, &Device::Cpu)
        .with_context(|| unreadable(&weights))?;
    let tokenizer = (Tokenizer::from_file(&tokenizer).map_err(anyhow::Error::from_boxed))
        .with_context(|| unreadable(&tokenizer))?;
    let text = match &arguments.perplexity {
        Some(path) => fs::read_to_string(path).with_context(|| unreadable(path))?,
        None => arguments.prompt.clone(),
    };
    let encoded = tokenizer
        .encode(text, false)
        .map_err(anyhow::Error::from_boxed)?;

    let run = |comm: Communicator| {
        let model = Model::new(&weights, &comm, arguments.codec)?;
        if arguments.perplexity.is_some() {
            return perplexity(&model, encoded.get_ids());
        }
        let (tokens, hash) = generate(&model, encoded.get_ids(), arguments.tokens)?;
        let text = tokenizer
            .decode(&tokens, false)
            .map_err(anyhow::Error::from_boxed)?;
        Ok(format!("{text}\nlogits {hash:016x}"))
    };
    let comms = Communicator::init_all(arguments.ranks)?;
    let reports: Vec<String> = thread::scope(|scope| {
        let threads = Vec::from_iter(comms.into_iter().map(|comm| scope.spawn(|| run(comm))));
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().map_err(|_| anyhow!("a rank panicked"))?
        };
        threads.into_iter().map(join).collect::<Result<_>>()
    })?;
    ensure!(
        reports.iter().all(|report| *report == reports[0]),
        "the ranks disagree: {reports:?}"
    );
    Ok(writeln!(io::stdout(), "{}", reports[0])?)
}

/// Takes the likeliest token each time. It gives all the tokens, and a hash of the logits.
fn generate(model: &Model<'_>, prompt: &[u32], count: usize) -> Result<(Vec<u32>, u64)> {
    ensure!(!prompt.is_empty(), "the prompt is empty");
    ensure!(
        prompt.len().saturating_add(count) <= MOST_TOKENS,
        "the model takes at most {MOST_TOKENS} tokens"
    );
    let (mut tokens, mut hash) = (prompt.to_vec(), Xxh3::new());
    for _ in 0..count {
        let logits = model.logits(&tokens, 1)?.flatten_all()?;
        for logit in logits.to_vec1::<f32>()? {
            hash.update(&logit.to_le_bytes());
        }
        tokens.push(logits.argmax(0)?.to_scalar()?);
    }
    Ok((tokens, hash.digest()))
}

/// Each window of the text is scored by itself.
fn perplexity(model: &Model<'_>, tokens: &[u32]) -> Result<String> {
    const WINDOW: usize = 256;
    ensure!(tokens.len() > 1, "the text needs at least two tokens");
    let (mut loss, mut count) = (0.0, 0);
    for window in tokens.chunks(WINDOW).filter(|window| window.len() > 1) {
        let (given, wanted) = (&window[..window.len() - 1], &window[1..]);
        let scores = log_softmax(&model.logits(given, given.len())?)?;
        let found = scores.gather(&Tensor::new(wanted, &Device::Cpu)?.unsqueeze(1)?, 1)?;
        loss -= f64::from(found.sum_all()?.to_scalar::<f32>()?);
        count += wanted.len();
    }
    Ok(format!(
        "perplexity {:.3} over {count} tokens",
        (loss / count as f64).exp()
    ))
}
