//! Time, by criterion, and peak bytes of each kernel, on synthetic weights in the 30B's shapes.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};

fn main() -> anyhow::Result<()> {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    ssd_bench::microbench::for_each(&mut |name, tokens, workload| {
        let (group, case) = name.split_once('/').unwrap_or_default();
        let (mut group, mut peak_bytes) = (criterion.benchmark_group(group), None);
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(tokens as u64));
        group.bench_function(case, |bencher| {
            bencher.iter_custom(|iterations| {
                let runs = (0..iterations).map(|_| {
                    let (seconds, bytes) =
                        workload().unwrap_or_else(|error| panic!("{name}: {error:#}"));
                    peak_bytes = peak_bytes.max(Some(bytes));
                    Duration::from_secs_f64(seconds)
                });
                runs.sum()
            });
        });
        group.finish();
        if let Some(bytes) = peak_bytes {
            println!(
                "{name}: peak {:.1} MiB above its inputs\n",
                bytes as f64 / f64::from(1 << 20)
            );
        }
    })?;
    criterion.final_summary();
    Ok(())
}
