bevatron_layer(infer USES formats)
