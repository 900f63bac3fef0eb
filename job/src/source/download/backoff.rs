//! When to ask a busy hub again.

use std::time::Duration;

use ureq::http::{HeaderMap, StatusCode};

const RETRIES_MAX: u32 = 5;
/// The first wait where the server names none. Each later one is twice as long.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The most that one request waits in all. The hub counts requests in windows of five minutes.
const WAITING_MAX: Duration = Duration::from_secs(360);

/// The retries of one request.
#[derive(Default)]
pub(super) struct Backoff {
    retries: u32,
    waited: Duration,
}

impl Backoff {
    /// How long to wait after this answer, or else why not to ask again.
    pub(super) fn next(
        &mut self,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Result<Duration, String> {
        let answer = format!("the server answered with status {}", status.as_u16());
        if !may_pass(status) {
            return Err(answer);
        }
        let advice = match status {
            StatusCode::TOO_MANY_REQUESTS => "try later, or set HF_TOKEN for a higher rate limit",
            _ => "try later",
        };
        if self.retries == RETRIES_MAX {
            return Err(format!("{answer}, also after {RETRIES_MAX} retries ({advice})"));
        }
        let wait = requested_wait(status, headers).unwrap_or(FIRST_WAIT * (1 << self.retries));
        self.waited = self.waited.saturating_add(wait);
        if self.waited > WAITING_MAX {
            return Err(format!("{answer} and asks for a wait of {} s ({advice})", wait.as_secs()));
        }
        self.retries += 1;
        Ok(wait)
    }
}

fn may_pass(status: StatusCode) -> bool {
    match status {
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::NOT_IMPLEMENTED | StatusCode::HTTP_VERSION_NOT_SUPPORTED => false,
        _ => status.is_server_error(),
    }
}

/// The longest wait that the headers ask for. A `Retry-After` that is a date is not read.
fn requested_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let values = |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let retry_after = values("retry-after").filter_map(seconds);
    let limits = values("ratelimit").flat_map(|list| list.split(','));
    let resets = limits.filter(|_| status == StatusCode::TOO_MANY_REQUESTS).filter_map(reset);
    retry_after.chain(resets).max().map(Duration::from_secs)
}

/// The seconds until a spent limit is renewed. `"api";r=0;t=55` has no requests left for 55 s.
fn reset(limit: &str) -> Option<u64> {
    let parameter = |name| {
        let mut pairs = limit.split(';').filter_map(|pair| pair.split_once('='));
        seconds(pairs.find(|(key, _)| key.trim() == name)?.1)
    };
    if parameter("r")? > 0 {
        return None;
    }
    // The server has rounded to whole seconds.
    Some(parameter("t")?.saturating_add(1))
}

fn seconds(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every wait in seconds, for a server that always answers the same.
    fn waits(status: u16, headers: &[(&'static str, &str)]) -> Vec<f64> {
        let mut map = HeaderMap::new();
        for &(name, value) in headers {
            map.append(name, value.parse().unwrap());
        }
        let mut backoff = Backoff::default();
        let status = StatusCode::from_u16(status).unwrap();
        std::iter::from_fn(|| Some(backoff.next(status, &map).ok()?.as_secs_f64())).collect()
    }

    #[test]
    fn waits_double_unless_the_server_names_one() {
        let doubling = [0.5, 1.0, 2.0, 4.0, 8.0];
        for status in [408, 429, 500, 502, 503, 504, 522] {
            assert_eq!(waits(status, &[]), doubling);
            assert_eq!(waits(status, &[("retry-after", "7")]), [7.0; 5]);
        }
        for unread in ["", "-1", "1e9", "Wed, 21 Oct 2015 07:28:00 GMT"] {
            assert_eq!(waits(503, &[("retry-after", unread)]), doubling);
        }
        for status in [304, 400, 410, 416, 501] {
            assert!(waits(status, &[("retry-after", "1")]).is_empty());
        }
    }

    #[test]
    fn only_a_spent_rate_limit_is_waited_for() {
        let first = |status, limit| waits(status, &[("ratelimit", limit), ("retry-after", "3")])[0];
        assert_eq!(first(429, r#""resolvers";r=0;t=55"#), 56.0);
        assert_eq!(first(429, r#""api";r=9;t=200, "pages"; t=20; r=0"#), 21.0);
        assert_eq!(first(429, r#""api";r=9;t=200"#), 3.0);
        assert_eq!(first(503, r#""api";r=0;t=200"#), 3.0);
    }

    #[test]
    fn all_the_waits_together_are_bounded() {
        assert_eq!(waits(429, &[("ratelimit", r#""api";r=0;t=300"#)]), [301.0]);
        assert_eq!(waits(503, &[("retry-after", "100")]), [100.0; 3]);
        assert!(waits(429, &[("ratelimit", &format!("a;r=0;t={}", u64::MAX))]).is_empty());
    }
}
