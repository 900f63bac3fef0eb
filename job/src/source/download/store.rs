//! Writing to a cache that other processes are writing to.
//!
//! On Lustre, GPFS and some NFS mounts, every caller gets a lock at once. So a lock here only saves
//! bandwidth. A process writes to names of its own, and renames what is complete into place.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use ring::digest;

use crate::source::files::parent;

pub(super) const CHUNK_BYTES: usize = 1 << 20;

/// Tells our unfinished files from those of `huggingface_hub`, which are left alone.
const MARK: &str = "shardlock-";
const UNFINISHED: &str = "incomplete";

/// A blob that this process is downloading, as `<etag>.shardlock-<random>.incomplete`.
///
/// If it is dropped unfinished, it becomes `<etag>.incomplete`, for a later download to copy.
pub(super) struct Partial<'a> {
    file: File,
    pub(super) path: PathBuf,
    blob: &'a Path,
    etag: &'a str,
}

impl<'a> Partial<'a> {
    pub(super) fn create(blob: &'a Path, etag: &'a str) -> io::Result<Self> {
        fs::create_dir_all(parent(blob))?;
        let path = draft_of(blob);
        let file = File::options().read(true).append(true).create_new(true).open(&path)?;
        Ok(Self { file, path, blob, etag })
    }

    /// Starts with a copy of the longest earlier download. Its process may be running still, so its
    /// file is only read. A file with no hash to check the result against starts empty.
    pub(super) fn resume(&mut self, size: u64) {
        let earlier = unfinished(self.blob, self.etag).filter(|path| *path != self.path);
        let longest = earlier.max_by_key(|path| path.metadata().map_or(0, |about| about.len()));
        if let (true, Some(Ok(file))) = (is_sha256(self.etag), longest.map(File::open)) {
            // The other file may vanish midway. What was copied by then is as good a start.
            let _ = io::copy(&mut file.take(size), &mut self.file);
        }
    }

    pub(super) fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.file.set_len(0)
    }

    pub(super) fn is_intact(&mut self, size: u64) -> io::Result<bool> {
        Ok(self.len()? == size && (!is_sha256(self.etag) || self.hash_agrees()?))
    }

    fn hash_agrees(&mut self) -> io::Result<bool> {
        let mut hash = digest::Context::new(&digest::SHA256);
        let mut buffer = vec![0; CHUNK_BYTES];
        self.file.rewind()?;
        while let count @ 1.. = self.file.read(&mut buffer)? {
            hash.update(buffer.get(..count).unwrap_or_default());
        }
        let hex: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(hex.eq_ignore_ascii_case(self.etag))
    }

    /// Becomes the blob, unless another process was first and may be reading its own.
    pub(super) fn finish(self, size: u64) -> io::Result<()> {
        if has_size(self.blob, size) {
            return fs::remove_file(&self.path);
        }
        self.file.sync_all()?;
        fs::rename(&self.path, self.blob)
    }
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        let kept = self.blob.with_file_name(format!("{}.{UNFINISHED}", self.etag));
        let kept_len = kept.metadata().map_or(0, |about| about.len());
        let is_further = is_sha256(self.etag) && self.len().is_ok_and(|len| len > kept_len);
        if !is_further || fs::rename(&self.path, kept).is_err() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Removes the unfinished downloads of a file that is now in the cache, such as those of killed
/// processes. A process that is still writing one finds the file when it ends or fails.
pub(super) fn remove_unfinished(blob: &Path, etag: &str) {
    for path in unfinished(blob, etag) {
        let _ = fs::remove_file(path);
    }
}

fn unfinished(blob: &Path, etag: &str) -> impl Iterator<Item = PathBuf> {
    let kept = format!("{etag}.{UNFINISHED}");
    let drafts = format!("{etag}.{MARK}");
    let entries = fs::read_dir(parent(blob)).into_iter().flatten().flatten();
    let is_ours = move |name: &str| name == kept || name.starts_with(&drafts);
    entries.filter(move |it| it.file_name().to_str().is_some_and(&is_ours)).map(|it| it.path())
}

/// A large file's ETag is its SHA-256. A small one's is not, and its size has to do.
fn is_sha256(etag: &str) -> bool {
    etag.len() == 64
}

pub(super) fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|about| about.len() == size)
}

/// A name beside `path` that nobody else uses. Process ids repeat across nodes and containers.
fn draft_of(path: &Path) -> PathBuf {
    let random = RandomState::new().hash_one(std::process::id());
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{MARK}{random:016x}.{UNFINISHED}"));
    name.into()
}

/// Waits for other processes that download the same file, if the file system and its permissions
/// allow it. The lock ends with the returned file.
pub(super) fn lock(path: &Path) -> Option<File> {
    fs::create_dir_all(parent(path)).ok()?;
    let file = match File::create_new(path) {
        Ok(file) => {
            // Whatever the umask, the others who share this cache must be able to take it.
            #[cfg(unix)]
            let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664));
            file
        }
        // Only NFS needs a file to be writable to lock it.
        Err(_) => File::options().write(true).open(path).or_else(|_| File::open(path)).ok()?,
    };
    file.lock().ok().map(|()| file)
}

/// Gives the blob its name in a snapshot.
pub(super) fn link_blob(blob: &Path, link: &Path, etag: &str) -> io::Result<()> {
    fs::create_dir_all(parent(link))?;
    #[cfg(unix)]
    {
        let draft = draft_of(link);
        if std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), &draft).is_ok() {
            return fs::rename(&draft, link).inspect_err(|_| drop(fs::remove_file(&draft)));
        }
    }
    // Without symbolic links, `huggingface_hub` too keeps the file in the snapshot.
    fs::rename(blob, link)
}

/// Writes `text` by way of a draft beside `scratch`, so that a reader finds all of it or none.
pub(super) fn replace(path: &Path, scratch: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(parent(path))?;
    fs::create_dir_all(parent(scratch))?;
    let draft = draft_of(scratch);
    let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}
