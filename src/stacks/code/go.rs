//! Go's own table of functions, which even a stripped program keeps. It is searched in the file.
//! The layout is that of Go 1.18 and later, from `runtime/symtab.go`.

use super::elf::Elf;
use crate::text::human::text_from_bytes;

const MAGICS: [u32; 2] = [0xffff_fff0, MAGIC_OF_1_20];
const MAGIC_OF_1_20: u32 = 0xffff_fff1;
const LONGEST_VALUE_TABLE: usize = 16 << 10;

/// Offsets in a function's record.
const NAME_FIELD: u64 = 4;
const STACK_SIZES_FIELD: u64 = 16;
const FILES_FIELD: u64 = 20;
const LINES_FIELD: u64 = 24;
const UNIT_FIELD: u64 = 32;

/// All places are offsets in the file.
pub struct GoTable {
    function_count: u64,
    text_address: u64,
    instruction_bytes: u64,
    names: u64,
    units: u64,
    file_names: u64,
    value_tables: u64,
    functions: u64,
}

struct Function {
    record: u64,
    /// How far into the function the wanted address is.
    inside: u64,
}

impl GoTable {
    pub fn find(elf: &Elf) -> Option<Self> {
        let section = elf
            .section(".gopclntab")
            .or(elf.section(".data.rel.ro.gopclntab"))?;
        let header = elf.read(section.offset, 72)?;
        if !MAGICS.contains(&u32::from_le_bytes(*header.first_chunk()?)) {
            return None;
        }
        let words: Vec<u64> = header[8..]
            .chunks_exact(8)
            .map(bytemuck::pod_read_unaligned)
            .collect();
        let place = |word: usize| {
            let inside = Some(words[word]).filter(|offset| *offset < section.size.min(1 << 32))?;
            section.offset.checked_add(inside)
        };
        Some(Self {
            function_count: words[0].min(section.size / 8).min(1 << 28),
            // A position-independent program leaves the address for its loader to fill in.
            text_address: Some(words[2])
                .filter(|address| *address != 0)
                .or(Some(elf.section(".text")?.address))?,
            instruction_bytes: header[6].into(),
            names: place(3)?,
            units: place(4)?,
            file_names: place(5)?,
            value_tables: place(6)?,
            functions: place(7)?,
        })
    }

    fn function_at(&self, elf: &Elf, address: u64) -> Option<Function> {
        let wanted = address.checked_sub(self.text_address)?;
        let start_of = |index: u64| elf.word(self.functions + 8 * index).map(u64::from);
        // One more entry than there are functions marks the end of the last.
        let mut low = 0;
        let mut high = self.function_count;
        if wanted < start_of(low)? || wanted >= start_of(high)? {
            return None;
        }
        while high - low > 1 {
            let middle = low.midpoint(high);
            if start_of(middle)? <= wanted {
                low = middle;
            } else {
                high = middle;
            }
        }
        Some(Function {
            record: self.functions + u64::from(elf.word(self.functions + 8 * low + 4)?),
            inside: wanted.checked_sub(start_of(low)?)?,
        })
    }

    pub fn name(&self, elf: &Elf, address: u64) -> Option<String> {
        let function = self.function_at(elf, address)?;
        let name = elf.word(function.record + NAME_FIELD)?;
        Some(text_from_bytes(&elf.text(self.names + u64::from(name))?))
    }

    /// Whether the function has made no frame at this address, so the frame pointer is its caller's.
    pub fn is_frameless(&self, elf: &Elf, address: u64) -> Option<bool> {
        let function = self.function_at(elf, address)?;
        Some(self.value(elf, &function, STACK_SIZES_FIELD)? == 0)
    }

    /// The source file and line.
    pub fn line(&self, elf: &Elf, address: u64) -> Option<(String, u64)> {
        let function = self.function_at(elf, address)?;
        let file = u32::try_from(self.value(elf, &function, FILES_FIELD)?).ok()?;
        let line = u64::try_from(self.value(elf, &function, LINES_FIELD)?).ok()?;
        let unit = elf.word(function.record + UNIT_FIELD)?;
        let name = elf.word(self.units + 4 * (u64::from(unit) + u64::from(file)))?;
        let name = elf.text(self.file_names + u64::from(name))?;
        Some((text_from_bytes(&name), line))
    }

    /// A value table is a run of pairs: a change of the value, which starts at -1, and the number of
    /// instructions for which the new value holds.
    fn value(&self, elf: &Elf, function: &Function, field: u64) -> Option<i64> {
        let table = elf.word(function.record + field).filter(|at| *at != 0)?;
        let bytes = elf.read_up_to(self.value_tables + u64::from(table), LONGEST_VALUE_TABLE)?;
        let mut bytes = gimli::EndianSlice::new(&bytes, gimli::LittleEndian);
        let mut next = || u32::try_from(gimli::leb128::read::unsigned(&mut bytes).ok()?).ok();
        let mut value = -1;
        let mut end = 0;
        while end <= function.inside {
            let zigzag = i64::from(next()?);
            if zigzag == 0 && end > 0 {
                return None;
            }
            value += (zigzag >> 1) ^ -(zigzag & 1);
            end += u64::from(next()?) * self.instruction_bytes;
        }
        Some(value)
    }
}
