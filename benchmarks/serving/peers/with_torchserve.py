import workload

predict = workload.load()


def handle(data, context):
    return data and [{"y": row} for row in predict([each["body"]["x"] for each in data]).tolist()]
