//! A fake bidirectional stream for one session. One endpoint may detect a disconnect long after the
//! other.

use std::collections::VecDeque;

use fastrand::Rng;
use gridci_proto::RunnerId;
use gridci_proto::from_runner::Message;

use crate::Effect;

#[derive(Default)]
pub struct FakeConnection {
    pub runner: RunnerId,
    pub to_controller: VecDeque<Message>,
    pub to_runner: VecDeque<Effect>,
    /// The connection may still deliver in-flight messages, but will be closed later.
    pub is_failing: bool,
    /// The connection accepts no new messages.
    pub is_closed: bool,
}

impl FakeConnection {
    pub fn send_to_controller(&mut self, message: Message) {
        self.to_controller.extend((!self.is_closed).then_some(message));
    }

    pub fn send_to_runner(&mut self, effect: Effect) {
        self.to_runner.extend((!self.is_closed).then_some(effect));
    }

    pub fn close(&mut self) {
        (self.is_closed, self.is_failing) = (true, true);
    }

    /// Drops the next message in a random direction. A real stream, in contrast,
    /// loses only trailing messages. Returns true if a message was dropped.
    pub fn drop_message(&mut self, rng: &mut Rng) -> bool {
        let is_lost = if rng.bool() {
            self.to_controller
                .pop_front_if(|message| matches!(message, Message::Report(_)))
                .is_some()
        } else {
            self.to_runner
                .pop_front_if(|effect| !matches!(effect, Effect::HelloResponse(_)))
                .is_some()
        };
        self.is_failing |= is_lost;
        is_lost
    }

    /// Appends a copy of the next message in a random direction behind all in-flight messages.
    /// Returns true if a message was duplicated.
    pub fn duplicate_message(&mut self, rng: &mut Rng) -> bool {
        match (rng.bool(), self.to_controller.front(), self.to_runner.front()) {
            (true, Some(report @ Message::Report(_)), _) => {
                self.to_controller.push_back(report.clone())
            }
            (false, _, Some(Effect::Stop(stop))) => {
                self.to_runner.push_back(Effect::Stop(stop.clone()))
            }
            (false, _, Some(Effect::Acknowledge(acknowledgement))) => {
                self.to_runner.push_back(Effect::Acknowledge(*acknowledgement))
            }
            _ => return false,
        }
        true
    }
}
