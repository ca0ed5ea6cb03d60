import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Base64;
import java.util.Properties;
import java.util.Random;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.CloseOptions.GroupMembershipOperation;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.processor.api.FixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** The events' job on Kafka Streams. event_job.py describes its records. */
public final class StreamsEvents {
    public record Request(long n, int size) {}

    static final ObjectReader READER = new ObjectMapper().readerFor(Request.class);
    static final String WORKER = Launch.setting("WORKER");
    static final String NOISE = noise();

    public static void main(String[] args) {
        StreamsBuilder builder = new StreamsBuilder();
        builder.addStateStore(
                Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore("kept"), Serdes.String(), Serdes.String()));
        builder.stream(Launch.setting("SOURCE"), Consumed.with(Serdes.String(), Serdes.ByteArray()))
                .mapValues(StreamsEvents::decode)
                .processValues(Keeper::new, "kept")
                .to(Launch.setting("SINK"), Produced.with(Serdes.String(), Serdes.String()));

        KafkaStreams streams = new KafkaStreams(builder.build(), config());
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            // By default it stays in the group, and its tasks wait out the session.
            streams.close(CloseOptions.groupMembershipOperation(GroupMembershipOperation.LEAVE_GROUP));
            Runtime.getRuntime().halt(0);
        }));
        Launch.start(streams);
    }

    static Properties config() {
        Properties config = Launch.commonConfig();
        config.put("num.standby.replicas", Launch.setting("STANDBYS"));
        config.put("consumer.session.timeout.ms", Launch.setting("SESSION_MS"));
        config.put("probing.rebalance.interval.ms", 60_000); // The least that it allows.
        return config;
    }

    static final class Keeper implements FixedKeyProcessor<String, Request, String> {
        private FixedKeyProcessorContext<String, String> context;
        private KeyValueStore<String, String> kept;

        @Override
        public void init(FixedKeyProcessorContext<String, String> context) {
            this.context = context;
            this.kept = context.getStateStore("kept");
        }

        @Override
        public void process(FixedKeyRecord<String, Request> record) {
            Request request = record.value();
            if (request.size() > 0) {
                int start = (int) (request.n() * request.size() % (NOISE.length() - request.size()));
                kept.put(record.key(), NOISE.substring(start, start + request.size()));
                return;
            }
            String stored = kept.get(record.key());
            long seen = stored == null ? 0 : Long.parseLong(stored);
            kept.put(record.key(), Long.toString(seen + 1));
            String answer = "{\"n\":" + request.n() + ",\"seen\":" + seen + ",\"worker\":" + WORKER + "}";
            context.forward(record.withValue(answer));
        }
    }

    static Request decode(byte[] raw) {
        try {
            return READER.readValue(raw);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static String noise() {
        byte[] bytes = new byte[3 << 20];
        new Random(0).nextBytes(bytes);
        return Base64.getEncoder().encodeToString(bytes);
    }
}
