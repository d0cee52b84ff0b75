//! IANA time zones for chrono, from bundled TZif data, so that the host needs no tzdata package.
//!
//! `chrono-tz` is not used because its static tables need about 29,000 dynamic relocations, which
//! add more than a millisecond to the start of every `gridci` process.

use std::sync::Arc;

use chrono::{
    Datelike, FixedOffset, MappedLocalTime, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeZone,
    Timelike, Utc,
};
use tz::LocalTimeType;
use tz::datetime::FoundDateTimeKind;

#[derive(Clone, Debug)]
pub struct IanaTimeZone(Arc<tz::TimeZone>);

#[derive(Clone, Debug)]
pub struct IanaOffset {
    zone: IanaTimeZone,
    offset: FixedOffset,
}

impl IanaTimeZone {
    /// Parses the zone `name`, such as `Europe/Berlin`. The name is case-insensitive.
    pub fn find(name: &str) -> Option<Self> {
        let zone = tz::TimeZone::from_tz_data(tzdb_data::find_raw(name.as_bytes())?).ok()?;
        Some(Self(zone.into()))
    }

    fn build_offset(&self, time_type: &LocalTimeType) -> IanaOffset {
        let offset = FixedOffset::east_opt(time_type.ut_offset()).unwrap_or(Utc.fix());
        IanaOffset { zone: self.clone(), offset }
    }
}

impl Offset for IanaOffset {
    fn fix(&self) -> FixedOffset {
        self.offset
    }
}

impl TimeZone for IanaTimeZone {
    type Offset = IanaOffset;

    fn from_offset(offset: &IanaOffset) -> Self {
        offset.zone.clone()
    }

    fn offset_from_local_date(&self, local_date: &NaiveDate) -> MappedLocalTime<IanaOffset> {
        self.offset_from_local_datetime(&local_date.and_time(NaiveTime::MIN))
    }

    fn offset_from_local_datetime(
        &self,
        local_time: &NaiveDateTime,
    ) -> MappedLocalTime<IanaOffset> {
        let [month, day, hour, minute, second] = [
            local_time.month(),
            local_time.day(),
            local_time.hour(),
            local_time.minute(),
            local_time.second(),
        ]
        .map(|field| field as u8);
        let zone = tz::TimeZone::as_ref(&self.0);
        let instants =
            tz::DateTime::find(local_time.year(), month, day, hour, minute, second, 0, zone);
        let mut offsets =
            instants.unwrap_or_default().into_inner().into_iter().filter_map(|kind| match kind {
                FoundDateTimeKind::Normal(time) => Some(self.build_offset(time.local_time_type())),
                FoundDateTimeKind::Skipped { .. } => None,
            });
        match (offsets.next(), offsets.next_back()) {
            (Some(earliest_offset), Some(latest_offset)) => {
                MappedLocalTime::Ambiguous(earliest_offset, latest_offset)
            }
            (Some(offset), None) => MappedLocalTime::Single(offset),
            _ => MappedLocalTime::None,
        }
    }

    fn offset_from_utc_date(&self, utc_date: &NaiveDate) -> IanaOffset {
        self.offset_from_utc_datetime(&utc_date.and_time(NaiveTime::MIN))
    }

    fn offset_from_utc_datetime(&self, utc_time: &NaiveDateTime) -> IanaOffset {
        let time_type = self.0.find_local_time_type(utc_time.and_utc().timestamp());
        self.build_offset(time_type.unwrap_or(&LocalTimeType::utc()))
    }
}
