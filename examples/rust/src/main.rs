//! Streams text, saves speech and reassembles a large tensor from the pipeline in tones.yaml.
//!
//! usage: cargo run -- ADDRESS TEXT FILE.wav

use std::io::Write;

use prost::Message;
use tonic::Request;

#[allow(dead_code)]
mod pb {
    tonic::include_proto!("stagemesh.v1");
}
use pb::mesh_service_client::MeshServiceClient;
use pb::{Audio, Chunk, DType, GenerateRequest, Tensor, Value, ValueMap, audio, value};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, address, text, wav_path] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give an address, some text and a WAV file to write".into());
    };
    let width = Value { kind: Some(value::Kind::IntValue(500_000)) };
    let embed = ValueMap { fields: [("width".into(), width)].into(), ..Default::default() };
    let mut request = Request::new(GenerateRequest {
        inputs: vec![Chunk { text: text.clone(), ..Default::default() }],
        params: [("embed".into(), embed)].into(),
        ..Default::default()
    });
    if let Ok(token) = std::env::var("STAGEMESH_TOKEN") {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse()?);
    }
    let mut client = MeshServiceClient::connect(format!("http://{address}")).await?;
    let mut stream = client.generate(request).await?.into_inner();

    let (mut sounds, mut tensors, mut partial) = (Vec::new(), Vec::new(), Vec::new());
    while let Some(mut response) = stream.message().await? {
        // A message's fragment comes after its chunks.
        if let Some(fragment) = response.fragment {
            partial.extend(fragment.data);
            if partial.len() as u64 == fragment.total_size {
                response.chunks.push(Chunk::decode(&std::mem::take(&mut partial)[..])?);
            }
        }
        for chunk in response.chunks {
            print!("{}", chunk.text);
            std::io::stdout().flush()?;
            sounds.extend(chunk.audio);
            tensors.extend(chunk.embeds);
        }
    }
    println!();
    tensors.iter().try_for_each(describe)?;
    save_wav(wav_path, &sounds)
}

fn describe(tensor: &Tensor) -> Result<()> {
    if tensor.dtype() != DType::Float32 {
        return Err(format!("expected float32, got {:?}", tensor.dtype()).into());
    }
    let (elements, _) = tensor.data.as_chunks();
    let sum: f64 = elements.iter().map(|bytes| f64::from(f32::from_le_bytes(*bytes))).sum();
    println!("tensor {}x{}, sum {sum:.0}", tensor.shape[0], tensor.shape[1]);
    Ok(())
}

fn save_wav(path: &str, sounds: &[Audio]) -> Result<()> {
    let first = sounds.first().ok_or("no audio came")?;
    let spec = hound::WavSpec {
        channels: first.channels.max(1).try_into()?,
        sample_rate: first.sample_rate,
        bits_per_sample: 16,
        sample_format: hound::SampleFormat::Int,
    };
    let mut wav = hound::WavWriter::create(path, spec)?;
    for sound in sounds {
        if let Some(audio::Content::Pcm(pcm)) = &sound.content {
            for bytes in pcm.as_chunks().0 {
                wav.write_sample(i16::from_le_bytes(*bytes))?;
            }
        }
    }
    Ok(wav.finalize()?)
}
