//! The Zarr metadata that the leader writes once every chunk is there, and the directories of it all.

use std::collections::BTreeSet;

use super::{ChunkSums, NewCheckpoint};
use crate::engine::commit::Steps;
use crate::engine::save_plan::PlannedArray;
use crate::error::{Error, Result};
use crate::format::array_info::ArrayInfo;
use crate::format::manifest::{self, BlobInfo, Manifest};
use crate::format::names::{self, METADATA_FILE};
use crate::format::saved;
use crate::store::pack::DATA_DIR;

impl NewCheckpoint {
    /// `chunks` are in order. Returns the manifest's arrays, frozen ones included, and its side files.
    pub(super) fn write_array_metadata(
        &self,
        steps: &Steps<'_>,
        chunks: &[ChunkSums],
    ) -> Result<(Vec<ArrayInfo>, Vec<BlobInfo>)> {
        let texts = self.describe_arrays(chunks)?;
        let side_files = match self.pack {
            Some(_) => self.write_tree(steps, chunks, &texts)?,
            None => self.write_nodes(steps, &texts).map(|()| Vec::new())?,
        };
        let info = |(array, text): (&PlannedArray, &String)| {
            let mut info = array.info.clone();
            info.checksum = saved::checksum_of(self.plan.layout, text)?;
            Ok(info)
        };
        let mut arrays = self
            .plan
            .arrays
            .iter()
            .zip(&texts)
            .map(info)
            .collect::<Result<Vec<_>>>()?;
        arrays.extend_from_slice(&self.frozen.arrays);
        arrays.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((arrays, side_files))
    }

    /// The `zarr.json` of every array. `chunks` are in order.
    fn describe_arrays(&self, mut chunks: &[ChunkSums]) -> Result<Vec<String>> {
        let (mut texts, mut sums) = (Vec::with_capacity(self.plan.arrays.len()), Vec::new());
        for (index, array) in self.plan.arrays.iter().enumerate() {
            let own;
            (own, chunks) = chunks.split_at(
                chunks
                    .iter()
                    .take_while(|chunk| chunk.array == index)
                    .count(),
            );
            if !own
                .iter()
                .map(|chunk| chunk.chunk)
                .eq(0..array.layout.grid.len())
            {
                let message = "the receipts do not list each of its chunks once";
                return Err(Error::damaged(message).with_array(&array.info.name));
            }
            sums.clear();
            sums.extend(own.iter().flat_map(|chunk| &chunk.sums));
            texts.push(array.layout.to_text(&sums)?);
        }
        Ok(texts)
    }

    /// Writes the `zarr.json` of every array, and of every group but the root, as files.
    fn write_nodes(&self, steps: &Steps<'_>, texts: &[String]) -> Result<()> {
        steps.in_parallel(
            self.plan.arrays.iter().zip(texts).enumerate(),
            |(index, (array, text))| {
                self.create_dir_of(index)?;
                self.write_file(
                    steps,
                    names::join(&array.info.path, METADATA_FILE),
                    text.as_bytes(),
                )
            },
        )?;
        let (group, infos) = (
            manifest::plain_group()?,
            self.plan.arrays.iter().map(|array| &array.info),
        );
        let write = |path| self.write_file(steps, names::join(path, METADATA_FILE), &group);
        steps
            .in_parallel(manifest::group_paths(infos), write)
            .map(drop)
    }

    /// Every directory of the attempt.
    pub(super) fn dirs(&self, manifest: &Manifest) -> BTreeSet<String> {
        let data_file = format!("{}{DATA_DIR}/", self.plan.layout.base());
        let mut dirs = BTreeSet::from([""]);
        if self.pack.is_some() {
            dirs.extend(names::parents(&data_file));
        } else {
            let infos = || self.plan.arrays.iter().map(|array| &array.info);
            dirs.extend(
                manifest::group_paths(infos())
                    .into_iter()
                    .chain(infos().map(ArrayInfo::path)),
            );
        }
        dirs.extend(manifest.files().flat_map(|file| names::parents(&file.path)));
        dirs.into_iter().map(str::to_owned).collect()
    }
}
