//! The devices behind shares and disks.

use super::dates::Dates;
use super::error::Error;
use crate::command::Share;
use crate::devices::PciFunction;
use crate::devices::virtio::{Disk, FileSystem, Virtio};
use crate::{cli, fuse};

pub fn serve(share: &Share, dates: &Dates) -> Result<Box<dyn PciFunction>, Error> {
    let server = fuse::Server::new(&share.path, share.writable)
        .map_err(|source| Error::Share { path: share.path.clone(), source })?;
    let server = server.owned_by(share.owner).on_clock(dates.of_shares.clone());
    Ok(Box::new(Virtio::new(FileSystem::new(&share.tag, server))))
}

pub fn disk((number, image): (usize, &cli::Disk)) -> Result<Box<dyn PciFunction>, Error> {
    let disk = Disk::open(&image.path, image.writable, number)
        .map_err(|source| Error::Disk { path: image.path.clone(), source })?;
    Ok(Box::new(Virtio::new(disk)))
}
