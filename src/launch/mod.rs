//! Running one fresh process under the watchdog.

pub mod capture;
pub mod keeper;
pub mod server;
mod watch;

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use regex::Regex;

use crate::archive::log::{Ending, Reply, Run, Stream};
use crate::interrupt;
use crate::probe::Pid;
use crate::probe::host::LoadMeter;
use crate::worker::protocol::Phase;
use capture::Capture;
use keeper::{Report, Spec};
use watch::Watch;

const POLL: Duration = Duration::from_millis(10);
/// How long a server may take to obey SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

pub struct Launch<'a> {
    /// This program, which is also the keeper.
    pub executable: &'a Path,
    pub spec: Spec,
    pub rules: Vec<Regex>,
    pub budget_bytes: u64,
    pub timeout: Option<Duration>,
    /// The request for a server, and how long it may take to get ready.
    pub server: Option<(server::Request, Duration)>,
}

enum Event {
    Keeper(Report),
    KeeperGone,
    PipeClosed,
    Ready,
    Replied(Reply),
}

/// The state of one launch.
struct Watchdog<'a> {
    launch: &'a Launch<'a>,
    socket: UnixStream,
    sender: Sender<Event>,
    /// Readiness is polled for as long as this lives.
    polling: Arc<()>,
    started: Instant,
    watch: Watch,
    run: Run,
    /// When the tree was asked to stop, after which nothing more is measured.
    stopping: Option<Instant>,
    ending: Option<Ending>,
    open_pipes: usize,
}

impl Launch<'_> {
    /// `None` if Ctrl-C cut the sample short.
    pub fn run(&self) -> Result<Option<(Run, Capture)>> {
        let meter = LoadMeter::start();
        let (started, wall_clock) = (Instant::now(), SystemTime::now());
        let (mut socket, keepers_end) = UnixStream::pair()?;
        // A group of its own keeps Ctrl-C for the driver alone.
        let mut keeper = Command::new(self.executable)
            .arg(keeper::SUBCOMMAND)
            .stdin(OwnedFd::from(keepers_end))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", self.executable.display()))?;
        socket.write_all(format!("{}\n", serde_json::to_string(&self.spec)?).as_bytes())?;

        let capture = Arc::new(Mutex::new(Capture::new(started, self.rules.clone())));
        let (sender, events) = mpsc::channel();
        listen(&mut keeper, socket.try_clone()?, &capture, &sender)?;
        let mut watchdog = Watchdog {
            launch: self,
            socket,
            sender,
            polling: Arc::new(()),
            started,
            watch: Watch::below(keeper.id() as Pid),
            run: Run {
                started: humantime::format_rfc3339_micros(wall_clock).to_string(),
                ..Run::default()
            },
            stopping: None,
            ending: None,
            open_pipes: 2,
        };
        let cpu_seconds = watchdog.follow(&events);
        keeper.wait()?;
        let mut run = watchdog.finish(&events);
        run.host_load = meter.finish(cpu_seconds);

        let mut capture = capture.lock().map_err(|_| anyhow!("the sample's output was lost"))?;
        let mut capture = std::mem::replace(&mut *capture, Capture::new(started, Vec::new()));
        run.phase_ends.append(&mut capture.phase_ends);
        run.stdout_sha256 = capture.stdout_sha256();
        Ok((!interrupt::requested()).then_some((run, capture)))
    }
}

fn listen(
    keeper: &mut Child,
    socket: UnixStream,
    capture: &Arc<Mutex<Capture>>,
    sender: &Sender<Event>,
) -> Result<()> {
    let pipes = [
        (Stream::Out, keeper.stdout.take().map(OwnedFd::from)),
        (Stream::Err, keeper.stderr.take().map(OwnedFd::from)),
    ];
    for (stream, pipe) in pipes {
        let (pipe, capture, sender) =
            (pipe.context("no pipe from the sample")?, capture.clone(), sender.clone());
        thread::spawn(move || {
            Capture::drain(&capture, stream, std::fs::File::from(pipe));
            sender.send(Event::PipeClosed).is_ok()
        });
    }
    let sender = sender.clone();
    thread::spawn(move || {
        let reports =
            BufReader::new(socket).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        reports
            .map(Event::Keeper)
            .chain([Event::KeeperGone])
            .all(|event| sender.send(event).is_ok())
    });
    Ok(())
}

impl Watchdog<'_> {
    /// Returns when the tree has ended, with the processor time that it used.
    fn follow(&mut self, events: &Receiver<Event>) -> f64 {
        loop {
            let event = events.recv_timeout(POLL).ok();
            if self.stopping.is_none() && self.run.pid != 0 {
                self.watch.read(self.elapsed_ms());
            }
            match event {
                Some(Event::Keeper(Report::Started(pid))) => self.on_start(pid),
                Some(Event::Keeper(Report::NotStarted(message))) => {
                    self.ending = Some(Ending::NotStarted(message));
                    return 0.0;
                }
                Some(Event::Keeper(Report::Ended { wait_status, peak_bytes, cpu_seconds })) => {
                    self.on_end(ExitStatus::from_raw(wait_status), peak_bytes);
                    return cpu_seconds;
                }
                Some(Event::KeeperGone) => {
                    if self.run.pid != 0 {
                        keeper::signal(-self.run.pid, libc::SIGKILL);
                    }
                    self.ending.get_or_insert(Ending::Signalled(libc::SIGKILL));
                    return 0.0;
                }
                Some(Event::PipeClosed) => self.open_pipes -= 1,
                Some(Event::Ready) => self.on_ready(),
                Some(Event::Replied(reply)) => self.on_reply(reply),
                None => {}
            }
            self.enforce();
        }
    }

    fn elapsed_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn on_start(&mut self, pid: Pid) {
        self.run.pid = pid;
        let Some((request, _)) = self.launch.server.clone() else { return };
        let (sender, polling) = (self.sender.clone(), Arc::downgrade(&self.polling));
        thread::spawn(move || {
            while polling.strong_count() > 0 && !request.is_ready() {
                thread::sleep(POLL);
            }
            sender.send(Event::Ready).is_ok()
        });
    }

    fn on_ready(&mut self) {
        let Some((request, _)) = self.launch.server.clone() else { return };
        self.run.phase_ends.push(("load".into(), self.elapsed_ms()));
        self.run.ready = Some(Phase {
            name: "load".into(),
            seconds: Some(self.started.elapsed().as_secs_f64()),
            process_bytes: Some(self.watch.memory.now_bytes),
            process_peak_bytes: Some(self.watch.memory.peak_bytes),
            ..Phase::default()
        });
        let sender = self.sender.clone();
        thread::spawn(move || sender.send(Event::Replied(request.send())).is_ok());
    }

    fn on_reply(&mut self, reply: Reply) {
        // A server that broke off may be dying: let it end by itself, so that its signal is known.
        if !matches!(reply, Reply::Broken { .. }) {
            self.ending.get_or_insert(Ending::Stopped);
            let _ = self.socket.write_all(&[keeper::TERMINATE]);
        }
        self.run.reply = Some(reply);
        self.stopping.get_or_insert_with(Instant::now);
    }

    fn on_end(&mut self, status: ExitStatus, peak_bytes: u64) {
        // What a server takes while it shuts down is not the request's.
        if self.ending != Some(Ending::Stopped) {
            self.watch.memory.peak_bytes = self.watch.memory.peak_bytes.max(peak_bytes);
        }
        let natural =
            status.code().map_or(Ending::Signalled(status.signal().unwrap_or(0)), Ending::Exited);
        self.ending.get_or_insert(natural);
    }

    fn enforce(&mut self) {
        let elapsed = self.started.elapsed();
        let waiting = self.launch.server.as_ref().filter(|_| self.run.ready.is_none());
        let limits = [self.launch.timeout, waiting.map(|(_, limit)| *limit)];
        let ending = match self.stopping {
            _ if interrupt::requested() => Ending::Stopped,
            Some(since) if since.elapsed() > GRACE => Ending::Stopped,
            None if self.watch.memory.peak_bytes > self.launch.budget_bytes => Ending::OverBudget,
            None if limits.into_iter().flatten().any(|limit| elapsed > limit) => Ending::TimedOut,
            _ => return,
        };
        self.ending.get_or_insert(ending);
        self.stopping.get_or_insert_with(Instant::now);
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn finish(mut self, events: &Receiver<Event>) -> Run {
        let wall_seconds = self.started.elapsed().as_secs_f64();
        let peak_bytes = self.watch.memory.peak_bytes;
        // A server may answer and exit at once. A process that escaped the tree may hold a pipe
        // open for ever.
        let mut awaits_reply = self.run.ready.is_some() && self.run.reply.is_none();
        while self.open_pipes > 0 || awaits_reply {
            match events.recv_timeout(GRACE) {
                Ok(Event::PipeClosed) => self.open_pipes -= 1,
                Ok(Event::Replied(reply)) => (self.run.reply, awaits_reply) = (Some(reply), false),
                Ok(_) => {}
                Err(_) => break,
            }
        }
        let over = peak_bytes > self.launch.budget_bytes;
        Run {
            wall_seconds,
            ending: if over { Ending::OverBudget } else { self.ending.unwrap_or_default() },
            peak_bytes: (peak_bytes > 0).then_some(peak_bytes),
            summed: self.watch.several,
            timeline: self.watch.timeline,
            ..self.run
        }
    }
}
