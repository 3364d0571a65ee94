//! Opens a recording by reading only its labels, and unpacks samples as they are asked for.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use zstd::stream::raw::{DParameter, Decoder, InBuffer, Operation, OutBuffer};

use super::frame::{Kind, LABEL_BYTES, Label};
use super::{Header, MAGIC, VERSION, figures, sections};
use crate::estimate::calls::{self, CallEstimator};
use crate::model::sample::Sample;

const WARM_UP_SAMPLES: usize = 10;
const PREAMBLE_BYTES: u64 = MAGIC.len() as u64 + 4;

/// Why a recording's samples end before its file does.
#[derive(Clone, Debug, PartialEq)]
pub enum Damage {
    /// A crash or a full disk stopped the writer.
    CutShort,
    Corrupt(String),
}

struct Frame {
    offset: u64,
    label: Label,
}

pub struct Recording {
    file: File,
    version: u32,
    pub header: Header,
    frames: Vec<Frame>,
    pub damage: Option<Damage>,
    /// A stream that is ready to unpack the sample with this number.
    cursor: Option<(usize, Decoder<'static>)>,
    /// The same for estimating the samples of an older kptitop again.
    estimator: Option<(usize, CallEstimator)>,
}

impl Recording {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(
            std::fs::metadata(path)?.is_file(),
            "it is not a regular file"
        );
        let file = File::open(path)?;
        let mut preamble = Vec::new();
        (&file).take(PREAMBLE_BYTES).read_to_end(&mut preamble)?;
        let (magic, version) = preamble.split_at(preamble.len().min(MAGIC.len()));
        ensure!(!magic.is_empty(), "it is empty");
        ensure!(MAGIC.starts_with(magic), "it is not a kptitop recording");
        let version = match version.try_into().map(u32::from_le_bytes) {
            Ok(known @ 1..=VERSION) => known,
            Ok(0) => bail!("it is corrupt: its format version is 0"),
            Ok(newer) => {
                bail!(
                    "it is in format version {newer}, newer than this kptitop reads ({VERSION}); upgrade kptitop"
                )
            }

            Err(_) => bail!("it is cut short inside its header"),
        };
        let (mut frames, damage) = scan(&file)?;
        let first = match (frames.first(), &damage) {
            (Some(_), _) => frames.remove(0),
            (None, Some(Damage::Corrupt(why))) => bail!("it is corrupt: {why}"),
            (None, _) => bail!("it is cut short inside its header"),
        };
        let header: Header =
            serde_json::from_slice(&stored_bytes(&file, &first).context("its header is corrupt")?)
                .context("its header is corrupt")?;
        if let Some(defect) = header.profile.as_ref().and_then(|profile| profile.defect()) {
            bail!("the profile in it is corrupt: {defect}");
        }
        Ok(Self {
            file,
            version,
            header,
            frames,
            damage,
            cursor: None,
            estimator: None,
        })
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    /// The number of the sample in which KPTI cost most, as it was estimated when recorded.
    pub fn peak(&self) -> Option<usize> {
        self.frames
            .iter()
            .enumerate()
            .max_by(|(_, a), (_, b)| a.label.cost_cpu_pct.total_cmp(&b.label.cost_cpu_pct))
            .map(|(at, _)| at)
    }

    pub fn has_labels(&self) -> bool {
        self.version > 1
    }

    /// Fastest when samples are read in order.
    pub fn sample(&mut self, number: usize) -> Result<Sample> {
        let sample = self
            .decode(number)
            .with_context(|| format!("sample {} is corrupt", number + 1))?;
        let is_outdated = sample
            .sampling
            .is_some_and(|sampling| sampling.estimator < calls::REVISION);
        if is_outdated {
            self.estimate_again(number, sample)
        } else {
            Ok(sample)
        }
    }

    /// The estimator learns as it goes, so after a jump it first reads the samples just before.
    fn estimate_again(&mut self, number: usize, mut sample: Sample) -> Result<Sample> {
        let earliest = number.saturating_sub(WARM_UP_SAMPLES);
        let ready = self
            .estimator
            .take()
            .filter(|(next, _)| (earliest..=number).contains(next));
        let (next, mut estimator) = ready.unwrap_or_else(|| (earliest, CallEstimator::new(0)));
        for earlier in next..number {
            estimator.fill(&mut self.decode(earlier)?);
        }
        calls::estimate_again(&mut estimator, &mut sample);
        self.estimator = Some((number + 1, estimator));
        Ok(sample)
    }

    fn decode(&mut self, number: usize) -> Result<Sample> {
        let bytes = self.unpack(number)?;
        match self.version {
            1 => figures::read(&bytes),
            _ => sections::decode_sample(&bytes),
        }
    }

    fn unpack(&mut self, number: usize) -> Result<Vec<u8>> {
        let earlier = self
            .frames
            .get(..=number)
            .context("there is no such sample")?;
        let key = earlier
            .iter()
            .rposition(|frame| frame.label.kind == Kind::KeySample)
            .context("no stream starts before it")?;
        let (first, mut stream) = match self
            .cursor
            .take()
            .filter(|(next, _)| (key + 1..=number).contains(next))
        {
            Some(cursor) => cursor,
            None => {
                let mut stream = Decoder::new()?;
                stream.set_parameter(DParameter::WindowLogMax(23))?;
                (key, stream)
            }
        };
        let mut unpacked = Vec::new();
        for frame in &earlier[first..] {
            let stored = stored_bytes(&self.file, frame)?;
            // One byte of room to spare shows a frame that holds more than its label says.
            unpacked = vec![0; frame.label.unpacked_bytes as usize + 1];
            let mut input = InBuffer::around(&stored);
            let mut output = OutBuffer::around(&mut unpacked[..]);
            let mut progress = None;
            while progress.replace((input.pos(), output.pos())) != Some((input.pos(), output.pos()))
            {
                stream.run(&mut input, &mut output)?;
            }
            ensure!(
                output.pos() == frame.label.unpacked_bytes as usize,
                "it does not unpack to its stated size"
            );
            unpacked.pop();
        }
        self.cursor = Some((number + 1, stream));
        Ok(unpacked)
    }
}

fn stored_bytes(file: &File, frame: &Frame) -> Result<Vec<u8>> {
    let mut bytes = vec![0; frame.label.stored_bytes as usize];
    file.read_exact_at(&mut bytes, frame.offset)?;
    (crc32fast::hash(&bytes) == frame.label.checksum)
        .then_some(bytes)
        .ok_or_else(|| anyhow!("it fails its checksum"))
}

/// Every complete frame, the header's first.
fn scan(file: &File) -> Result<(Vec<Frame>, Option<Damage>)> {
    let mut frames = Vec::new();
    let mut offset = PREAMBLE_BYTES;
    let end = file.metadata()?.len();
    let mut bytes = [0; LABEL_BYTES];
    while offset < end {
        // After a power cut a file can end in zeros.
        if file.read_exact_at(&mut bytes, offset).is_err() || bytes == [0; LABEL_BYTES] {
            return Ok((frames, Some(Damage::CutShort)));
        }
        let in_place = |label: Label| {
            if (label.kind == Kind::Header) == frames.is_empty() {
                Ok(label)
            } else {
                Err("a frame is out of place")
            }
        };
        let label = match Label::parse(&bytes).and_then(in_place) {
            Ok(label) => label,
            Err(why) => {
                return Ok((
                    frames,
                    Some(Damage::Corrupt(format!("{why}, at byte {offset}"))),
                ));
            }
        };
        let frame = Frame {
            offset: offset + LABEL_BYTES as u64,
            label,
        };
        offset = frame.offset + u64::from(label.stored_bytes);
        if offset > end {
            return Ok((frames, Some(Damage::CutShort)));
        }
        frames.push(frame);
    }
    Ok((frames, None))
}
