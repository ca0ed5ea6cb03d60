import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.fasterxml.jackson.databind.ObjectWriter;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.Arrays;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Bytes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.api.FixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;
import org.apache.kafka.streams.state.WindowStore;

/** The jobs on Kafka Streams. A stream thread runs one record at a time, so a wait blocks its partitions. */
public final class StreamsApp {
    public record Job(long id, long n, int draw, String pad) {}

    public record Done(long n) {}

    static final ObjectReader READER = new ObjectMapper().readerFor(Job.class);
    static final ObjectWriter WRITER = new ObjectMapper().writerFor(Done.class);
    static final long[] WAIT_MS = Arrays.stream(Launch.setting("WAITS").split(","))
            .mapToLong(seconds -> Math.round(1000 * Double.parseDouble(seconds)))
            .toArray();

    public static void main(String[] args) {
        StreamsBuilder builder = new StreamsBuilder();
        KStream<String, Job> jobs = builder
                .stream(Launch.setting("SOURCE"), Consumed.with(Serdes.String(), Serdes.ByteArray()))
                .mapValues(StreamsApp::decode);
        KStream<String, Done> results = switch (Launch.setting("JOB")) {
            case "count" -> count(builder, jobs);
            case "window" -> window(jobs);
            case "table_join" -> StreamsTables.join(jobs);
            case "foreign_join" -> StreamsTables.joinByForeignKey(jobs);
            case "regrouping" -> StreamsTables.regroup(jobs);
            default -> jobs.mapValues(StreamsApp::work);
        };
        results.mapValues(StreamsApp::encode)
                .to(Launch.setting("SINK"), Produced.with(Serdes.String(), Serdes.ByteArray()));

        Launch.start(new KafkaStreams(builder.build(), config()));
    }

    static Properties config() {
        boolean waits = WAIT_MS[1] > 0;
        int partitions = Integer.parseInt(Launch.setting("PARTITIONS"));
        int threads = waits ? partitions : Math.min(partitions, Runtime.getRuntime().availableProcessors());
        Properties config = Launch.commonConfig();
        config.put("num.stream.threads", threads);
        // A thread joins a rebalance only between polls, so slow records need short ones.
        config.put("consumer.max.poll.records", waits ? 20 : 5000);
        return config;
    }

    /** A processor can emit every update and still keep the store's cache, which the DSL's count cannot. */
    static KStream<String, Done> count(StreamsBuilder builder, KStream<String, Job> jobs) {
        builder.addStateStore(
                Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore("seen"), Serdes.String(), Serdes.Long())
                        .withCachingEnabled());
        return jobs.processValues(Counter::new, "seen");
    }

    static KStream<String, Done> window(KStream<String, Job> jobs) {
        Materialized<String, Long, WindowStore<Bytes, byte[]>> store = Materialized.as("seen");
        return jobs.groupByKey()
                .windowedBy(TimeWindows.ofSizeWithNoGrace(Duration.ofDays(365)))
                .count(store.withKeySerde(Serdes.String()).withCachingDisabled())
                .toStream()
                .map((window, count) -> KeyValue.pair(window.key(), new Done(count - 1)));
    }

    static final class Counter implements FixedKeyProcessor<String, Job, Done> {
        private FixedKeyProcessorContext<String, Done> context;
        private KeyValueStore<String, Long> seen;

        @Override
        public void init(FixedKeyProcessorContext<String, Done> context) {
            this.context = context;
            this.seen = context.getStateStore("seen");
        }

        @Override
        public void process(FixedKeyRecord<String, Job> record) {
            Long stored = seen.get(record.key());
            long n = stored == null ? 0 : stored;
            seen.put(record.key(), n + 1);
            context.forward(record.withValue(new Done(n)));
        }
    }

    static Done work(Job job) {
        long wait = WAIT_MS[job.draw()];
        try {
            if (wait > 0) {
                Thread.sleep(wait);
            }
        } catch (InterruptedException error) {
            throw new IllegalStateException(error);
        }
        return new Done(job.n());
    }

    static Job decode(byte[] raw) {
        try {
            return READER.readValue(raw);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static byte[] encode(Done done) {
        try {
            return WRITER.writeValueAsBytes(done);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
